/* An audio chain: biquad filters, a fixed-point FIR filter, and convolution by FFT. */
#include <math.h>
#include "../harness.h"

enum { POINTS = 2048, TAPS = 31, SECTIONS = 4 };
typedef struct {
    float re, im;
} Complex;
typedef struct {
    float b0, b1, b2, a1, a2, state1, state2;
} Biquad;

static Complex times(Complex a, Complex b) { return (Complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }

void reverse_bits(Complex *points, int count) {
    for (int at = 1, mirror = 0; at < count; at++) {
        int bit = count >> 1;
        for (; mirror & bit; bit >>= 1) mirror ^= bit;
        mirror ^= bit;
        if (at < mirror) {
            Complex held = points[at];
            points[at] = points[mirror];
            points[mirror] = held;
        }
    }
}

ENTRY void transform(Complex *points, int count, const Complex *roots, int inverse) {
    reverse_bits(points, count);
    for (int half = 1; half < count; half *= 2)
        for (int start = 0; start < count; start += 2 * half)
            for (int k = 0; k < half; k++) {
                Complex root = roots[k * (POINTS / 2 / half)];
                if (inverse) root.im = -root.im;
                Complex even = points[start + k], odd = times(points[start + k + half], root);
                points[start + k] = (Complex){even.re + odd.re, even.im + odd.im};
                points[start + k + half] = (Complex){even.re - odd.re, even.im - odd.im};
            }
    for (int at = 0; inverse && at < count; at++) points[at] = (Complex){points[at].re / count, points[at].im / count};
}

ENTRY void equalise(Biquad *sections, int section_count, float *samples, int count) {
    for (int at = 0; at < count; at++)
        for (Biquad *section = sections; section < sections + section_count; section++) {
            float in = samples[at], out = section->b0 * in + section->state1;
            section->state1 = section->b1 * in - section->a1 * out + section->state2;
            section->state2 = section->b2 * in - section->a2 * out;
            samples[at] = out;
        }
}

ENTRY void filter_fixed(const int16_t *in, int count, const int16_t *taps, int tap_count, int16_t *out) {
    for (int at = 0; at + tap_count <= count; at++) {
        int32_t sum = 1 << 11;
        for (int tap = 0; tap < tap_count; tap++) sum += in[at + tap] * taps[tap];
        sum >>= 12;
        out[at] = sum > INT16_MAX ? INT16_MAX : sum < INT16_MIN ? INT16_MIN : sum;
    }
}

void work(int rounds) {
    static Complex roots[POINTS / 2], response[POINTS], points[POINTS];
    static int16_t recorded[POINTS + TAPS], filtered[POINTS + TAPS], taps[TAPS];
    static float samples[POINTS];
    Biquad sections[SECTIONS];
    for (int k = 0; k < POINTS / 2; k++) roots[k] = (Complex){cos(2 * M_PI * k / POINTS), -sin(2 * M_PI * k / POINTS)};
    for (int at = 0; at < POINTS / 2; at++) response[at].re = (float)(random_unit() - 0.5) / (1 + at);
    for (int tap = 0; tap < TAPS; tap++) taps[tap] = random_below(1024) - 400;
    for (int at = 0; at < SECTIONS; at++) sections[at] = (Biquad){0.3f, 0.5f, 0.2f, -0.2f * at, 0.3f, 0, 0};
    transform(response, POINTS, roots, 0);
    for (int round = 0; round < rounds; round++) {
        int count = POINTS >> round % 3;
        for (int at = 0; at < count + TAPS; at++) recorded[at] = at * 300 % 20000 + random_below(4000) - 12000;
        filter_fixed(recorded, count + TAPS, taps, TAPS - round % 2 * 8, filtered);
        for (int at = 0; at < count; at++) samples[at] = filtered[at] / 32768.0f;
        equalise(sections, SECTIONS - round % 2, samples, count);
        for (int at = 0; at < count; at++) points[at] = (Complex){samples[at], 0};
        transform(points, count, roots, 0);
        for (int at = 0; at < count; at++) points[at] = times(points[at], response[at]);
        transform(points, count, roots, 1);
        observe_bytes(points, count * sizeof *points);
    }
}
