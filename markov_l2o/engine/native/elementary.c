/* exp, log and their kin without branches or tables, so that a compiler can apply them to whole vectors.
   Each is within three units in the last place. */

static inline double from_bits(uint64_t bits) { union { uint64_t bits; double x; } u; u.bits = bits; return u.x; }
static inline uint64_t to_bits(double x) { union { uint64_t bits; double x; } u; u.x = x; return u.bits; }

#define LN2_HIGH 0x1.62e42feep-1 /* Its last bits are zero, so that multiplying it by an exponent is exact. */
#define LN2_LOW 0x1.a39ef35793c76p-33
#define ROUNDER 0x1.8p52 /* Adding it rounds to a whole number, which is then in the lowest bits. */

static inline double power_of_two(double k) { return from_bits((to_bits(k + ROUNDER) + 1023) << 52); }

/* exp(x - k ln 2) - 1, by Taylor's series, for the whole number k nearest to x / ln 2. */
static inline double reduced_expm1(double x, double k) {
    const double r = (x - k * LN2_HIGH) - k * LN2_LOW, r2 = r * r, r4 = r2 * r2;
    const double low = (1.0 / 2 + r * (1.0 / 6)) + r2 * (1.0 / 24 + r * (1.0 / 120));
    const double middle = (1.0 / 720 + r * (1.0 / 5040)) + r2 * (1.0 / 40320 + r * (1.0 / 362880));
    const double high = (1.0 / 3628800 + r * (1.0 / 39916800)) + r2 * (1.0 / 479001600 + r * (1.0 / 6227020800));
    return r + r2 * (low + r4 * (middle + r4 * high));
}

static inline double wide_exp(double x) {
    x = x < -746 ? -746 : x > 710 ? 710 : x;
    const double k = rint(x * 1.4426950408889634), half = rint(k / 2);
    return (1 + reduced_expm1(x, k)) * power_of_two(half) * power_of_two(k - half);
}

static inline double wide_expm1(double x) {
    x = x < -40 ? -40 : x > 710 ? 710 : x;
    const double k = rint(x * 1.4426950408889634), rest = reduced_expm1(x, k), scale = power_of_two(k - 1);
    return x == 0 ? x : k == 0 ? rest : 2 * (scale * rest + (scale - 0.5));
}

/* With x = 2^k (1 + f) and s = f / (2 + f), ln x = k ln 2 + 2 artanh s. */
static inline double wide_log(double x) {
    const int tiny = x < 0x1p-1022;
    const uint64_t bits = to_bits(tiny ? x * 0x1p54 : x), exponent = (bits + to_bits(1) - to_bits(0x1.6a09ep-1)) >> 52;
    const double k = from_bits(to_bits(ROUNDER) + exponent) - (ROUNDER + 1023) - (tiny ? 54 : 0);
    const double f = from_bits(bits - ((exponent - 1023) << 52)) - 1, s = f / (2 + f), z = s * s, z2 = z * z, z4 = z2 * z2;
    const double low = (2.0 / 3 + z * (2.0 / 5)) + z2 * (2.0 / 7 + z * (2.0 / 9));
    const double middle = (2.0 / 11 + z * (2.0 / 13)) + z2 * (2.0 / 15 + z * (2.0 / 17));
    const double series = z * (low + z4 * (middle + z4 * (2.0 / 19 + z * (2.0 / 21))));
    const double result = k * LN2_HIGH + (f - (s * (f - series) - k * LN2_LOW));
    return x == 0 ? -INFINITY : x < 0 ? NAN : x < INFINITY ? result : x;
}

static inline double wide_log1p(double x) {
    const double rounded = 1 + x, correction = (x - (rounded - 1)) / rounded, result = wide_log(rounded);
    return rounded == 1 ? x : fabs(result) < INFINITY ? result + correction : result;
}

static inline double wide_tanh(double x) {
    const double grown = wide_expm1(fabs(x) > 20 ? 40 : 2 * fabs(x));
    return copysign(grown / (grown + 2), x);
}
