/* The rules, kernel and tuner of Taper's own matrix product. */
