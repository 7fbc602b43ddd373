/* CUDA devices, streams and NVTX. */
