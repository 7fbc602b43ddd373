/* Makes the compiler describe a kernel's parameters, so that typedefs and macros in a signature need no parser.
 *
 * Included after the user's source, with TP_KERNEL as the kernel's name. The PTX then has a comment for each
 * parameter, in order: "tp_parameter ACCESS KIND SIZE ALIGNMENT", where the last three describe what a pointer points
 * at. The numbers are those of core/probe/raw.h. */
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace tp_signature {

enum { VALUE, READ, WRITTEN };
enum { OTHER, REAL, SIGNED, UNSIGNED, BOOL, HALF, BFLOAT, E4M3, E5M2 };

template <int k, int s, int a = s> struct Facts { static constexpr int kind = k, size = s, alignment = a; };

template <class T> struct Element : Facts<OTHER, sizeof(T), alignof(T)> {};
template <> struct Element<void> : Facts<OTHER, 1> {};
template <> struct Element<float> : Facts<REAL, 4> {};
template <> struct Element<double> : Facts<REAL, 8> {};
template <> struct Element<bool> : Facts<BOOL, 1> {};
template <> struct Element<__half> : Facts<HALF, 2> {};
template <> struct Element<__nv_bfloat16> : Facts<BFLOAT, 2> {};
template <> struct Element<__nv_fp8_e4m3> : Facts<E4M3, 1> {};
template <> struct Element<__nv_fp8_e5m2> : Facts<E5M2, 1> {};
template <> struct Element<char> : Facts<SIGNED, 1> {};
#define TP_INTEGER(T)                                                                                                  \
    template <> struct Element<signed T> : Facts<SIGNED, sizeof(T)> {};                                                \
    template <> struct Element<unsigned T> : Facts<UNSIGNED, sizeof(T)> {};
TP_INTEGER(char)
TP_INTEGER(short)
TP_INTEGER(int)
TP_INTEGER(long)
TP_INTEGER(long long)

template <int access, class T> struct Note {
    static __device__ __forceinline__ void write() {
        asm volatile("// tp_parameter %0 %1 %2 %3" ::"n"(access), "n"(Element<T>::kind), "n"(Element<T>::size),
                     "n"(Element<T>::alignment));
    }
};

template <class T> struct Parameter : Note<VALUE, T> {};
template <class T> struct Parameter<T *> : Note<WRITTEN, T> {};
template <class T> struct Parameter<const T *> : Note<READ, T> {};
template <class T> struct Parameter<volatile T *> : Note<WRITTEN, T> {};
template <class T> struct Parameter<const volatile T *> : Note<READ, T> {};

template <class Function> struct Kernel;
template <class... T> struct Kernel<void(T...)> {
    static __device__ __forceinline__ void write() { (Parameter<T>::write(), ...); }
};

} // namespace tp_signature

extern "C" __global__ void tp_signature_notes() { tp_signature::Kernel<decltype(TP_KERNEL)>::write(); }
