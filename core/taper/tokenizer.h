/* Byte-level BPE. */
