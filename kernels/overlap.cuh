/* For a module that `overlaps`: Hopper starts its blocks while the kernel before it still runs, which hides the time
 * that a launch takes. */
#ifndef TP_OVERLAP_CUH
#define TP_OVERLAP_CUH

/* The next kernel's blocks may start once every block of this one has come here. */
TP_INLINE void tp_start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Waits for all earlier kernels. Before it, a kernel must write no device memory, and read only what they leave alone.
 * Every thread must call it. */
TP_INLINE void tp_await_last_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* The same, once these addresses, which are not null, have been computed. The assembler would move the wait above that
 * work, unless a branch depends on it. */
template <class... Pointers> TP_INLINE void tp_await_last_kernel(Pointers... addresses) {
    if (((unsigned long long)addresses | ...)) tp_await_last_kernel();
}

#endif
