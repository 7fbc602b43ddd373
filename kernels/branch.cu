/* One thread tells a conditional node of the graph that it is part of whether to run. The arguments are the node's
 * handle and the address of a bool. */
struct Arguments {
    unsigned long long handle;
    const bool *flag;
};

/* The driver supplies it. */
extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned value);

extern "C" __global__ void branch(const Arguments arguments) {
    cudaGraphSetConditional(arguments.handle, *arguments.flag);
}
