// Which build of the library this processor can run.

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

EXPORT bool has_avx2(void) {
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE) || !(c & bit_AVX)) return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    const bool system_saves_its_registers = (a & 6) == 6;
    return system_saves_its_registers && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
#else
    return false;
#endif
}
