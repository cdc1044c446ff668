// The addresses of ldmatrix.x4 on a 16 x 16 tile of halves: lane t names 16 bytes of row t % 16.
//   tilewright layout ldmatrix_reader.hpp --writer tile_writer.hpp --dtype f16
using LdmatrixRows = ck_tile::tile_distribution_encoding<
    ck_tile::sequence<>,
    ck_tile::tuple<ck_tile::sequence<16>, ck_tile::sequence<2, 8>>,
    ck_tile::tuple<ck_tile::sequence<2, 1>>,
    ck_tile::tuple<ck_tile::sequence<0, 0>>,
    ck_tile::sequence<2>,
    ck_tile::sequence<1>>;
