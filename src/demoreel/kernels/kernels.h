// What the C files share. They use nothing of Python's, so one build serves every version of it.

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef int64_t i64;

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
// Tells the compiler that the loop's writes do not overlap, which it cannot see for itself.
#define VECTORIZED _Pragma("clang loop vectorize(assume_safety) interleave(disable)")

_Static_assert(sizeof(void *) == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "needs 64 bits, little-endian");
