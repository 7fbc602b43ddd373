/* A run of neighbouring elements of one key or value, as the cache holds them.
 *
 * Stream s has a field of BITS[s] for every SPANS[s] elements. The first holds either the elements themselves, or codes
 * whose values are in a table in shared memory. The others hold scales, and `user_restore` joins them. */
constexpr bool PACKED = BITS[0] <= 8;
/* A table of over 32 entries has a copy for each lane, so that no two lanes meet in a bank. */
constexpr int COPIES = BITS[0] > 5 ? 32 : 1;

/* The table starts at a multiple of its size, so that an address takes no addition. */
TP_INLINE float &table_entry(unsigned bytes) {
    extern __shared__ char shared[];
    constexpr unsigned SIZE = PACKED ? COPIES * sizeof(float) << BITS[0] : 1;
    const unsigned start = ((unsigned)__cvta_generic_to_shared(shared) + SIZE - 1) & -SIZE;
    return *(float *)__cvta_shared_to_generic(start | bytes);
}

template <int STREAM, int RUN> struct Fields {
    static constexpr int WIDTH = BITS[STREAM], SPAN = WIDTH ? SPANS[STREAM] : 1;
    static constexpr int TOTAL = (RUN > SPAN ? RUN / SPAN : 1) * WIDTH, BYTES = (TOTAL + 7) / 8;
    static constexpr int PIECE = (BYTES & -BYTES) < 16 ? BYTES & -BYTES : 16; /* the bytes that are aligned */
    unsigned words[BYTES / 4 + 1];

    __device__ __forceinline__ void load(const tp_rows *streams, int batch, int head, int key, unsigned column) {
        if constexpr (WIDTH) {
            const tp_rows &rows = streams[STREAM];
            const unsigned bit = column / SPAN * WIDTH;
            const char *from = TP_GLOBAL(const char, rows.data) + (batch * rows.by_batch + head * rows.by_head) +
                               key * rows.by_row + bit / 8;
            TP_UNROLL for (int at = 0; at < BYTES; at += PIECE) {
                if constexpr (PIECE == 16) {
                    const uint4 x = __ldcs((const uint4 *)(from + at)); /* it is read once, so L2 need not keep it */
                    words[at / 4] = x.x, words[at / 4 + 1] = x.y, words[at / 4 + 2] = x.z, words[at / 4 + 3] = x.w;
                } else if constexpr (PIECE >= 4) {
                    tp_vector<unsigned, PIECE / 4> piece;
                    piece.load((const unsigned *)(from + at));
                    TP_UNROLL for (int i = 0; i < PIECE / 4; i++) words[at / 4 + i] = piece.words[i];
                } else {
                    unsigned piece = PIECE == 2 ? *(const unsigned short *)(from + at) : (unsigned char)from[at];
                    words[at / 4] = at % 4 ? words[at / 4] | piece << at % 4 * 8 : piece;
                }
            }
        }
    }

    /* The field of element j, times 2^SHIFT. */
    template <int SHIFT> __device__ __forceinline__ unsigned field(unsigned column, int j) const {
        const int bit = j / SPAN * WIDTH, low = bit % 32;
        const unsigned word = TOTAL < 8 ? words[0] >> column / SPAN * WIDTH % 8 : words[bit / 32];
        const unsigned moved = low + WIDTH > 32 ? __funnelshift_r(word, words[bit / 32 + 1], low) << SHIFT
                               : low >= SHIFT   ? word >> (low - SHIFT)
                                                : word << (SHIFT - low);
        return moved & (unsigned)((1ULL << WIDTH) - 1) << SHIFT;
    }

    __device__ __forceinline__ float value(const tp_decode_arguments &arguments, unsigned column, int j) const {
        if constexpr (!WIDTH)
            return 0;
        else if constexpr (TABLED[STREAM])
            return TP_GLOBAL(const float, arguments.tables[STREAM])[field<0>(column, j)];
        else
            return tp_float(field<0>(column, j));
    }
};

template <int RUN> struct Run {
    Fields<0, RUN> first;
    Fields<1, RUN> second;
    Fields<2, RUN> third;
    Fields<3, RUN> fourth;

    template <class... Place> __device__ __forceinline__ void load(Place... place) {
        first.load(place...), second.load(place...), third.load(place...), fourth.load(place...);
    }

    /* Element j of a packed run that starts at `column`. */
    __device__ __forceinline__ float element(const tp_decode_arguments &arguments, unsigned column, int j) const {
        const unsigned place = COPIES == 1 ? first.template field<2>(column, j)
                                           : first.template field<7>(column, j) | threadIdx.x % 32 * 4;
        const float code = table_entry(place);
        if (!RESTORES) return code;
        tp_long faults[TP_FLAG_WORDS];
        return user_restore(arguments.words, faults, code, second.value(arguments, column, j),
                            third.value(arguments, column, j), fourth.value(arguments, column, j));
    }

    /* Elements j and j + 1, for an even j, as TP_ELEMENTs. */
    __device__ __forceinline__ unsigned pair(const tp_decode_arguments &arguments, unsigned column, int j) const {
        if constexpr (PACKED)
            return tp_element_pair(element(arguments, column, j), element(arguments, column, j + 1));
        else
            return first.words[j / 2];
    }

    /* Element j of this run and of another. */
    __device__ __forceinline__ unsigned pair_with(const Run &other, const tp_decode_arguments &arguments,
                                                  unsigned column, int j) const {
        if constexpr (PACKED)
            return tp_element_pair(element(arguments, column, j), other.element(arguments, column, j));
        else
            return __byte_perm(first.words[j / 2], other.first.words[j / 2], j % 2 ? 0x7632 : 0x5410);
    }
};

/* Every thread must call it. */
TP_INLINE void fill_table(const tp_decode_arguments &arguments) {
    if constexpr (PACKED) {
        constexpr int CODES = 1 << BITS[0];
        static_assert(TP_DECODE_THREADS >= 256, "a thread takes one code");
        if (threadIdx.x < CODES) {
            const float value = arguments.tables[0][threadIdx.x];
            for (int i = 0; i < COPIES; i++)
                table_entry(4 * (threadIdx.x * COPIES + (threadIdx.x + i) % COPIES)) = value;
        }
        __syncthreads();
    }
}
