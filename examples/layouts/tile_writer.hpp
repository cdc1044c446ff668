// 128 threads copy a 64 x 64 tile of halves into shared memory, 16 bytes at a time.
//   tilewright layout tile_writer.hpp --dtype f16
struct CopyPolicy
{
    static constexpr ck_tile::index_t kTile  = 64;
    static constexpr ck_tile::index_t kWarps = 4;
    static constexpr ck_tile::index_t kLanes = 32;

    static constexpr auto MakeDistribution()
    {
        using namespace ck_tile;
        constexpr index_t K1 = 8;          // one vector
        constexpr index_t K0 = kTile / K1; // lanes along a row
        constexpr index_t M2 = kLanes / K0;
        constexpr index_t M0 = kTile / (kWarps * M2);

        return make_static_tile_distribution(
            tile_distribution_encoding<sequence<1>,
                                       tuple<sequence<M0, kWarps, M2>, sequence<K0, K1>>,
                                       tuple<sequence<1>, sequence<1, 2>>, /* warp, lane */
                                       tuple<sequence<1>, sequence<2, 0>>,
                                       sequence<1, 2>,
                                       sequence<0, 1>>{});
    }
};
