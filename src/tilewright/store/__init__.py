"""What Tilewright keeps on disk."""
