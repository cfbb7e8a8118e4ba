"""What the GPU kernels share. Importing any module here loads Pallas, so ops do it late."""
