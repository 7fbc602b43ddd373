/* Looking inside programs, and users' kernels. */
