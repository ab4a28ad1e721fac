"""Image decoding, preprocessing, tiling, statistics, masks and thresholding."""
