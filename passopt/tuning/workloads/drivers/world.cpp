// The WORLD vocoder analyses a sung vowel, and sings it again at a higher pitch.
#include <world/cheaptrick.h>
#include <world/d4c.h>
#include <world/dio.h>
#include <world/stonemask.h>
#include <world/synthesis.h>
#include "../harness.h"

constexpr int RATE = 16000, SAMPLES = 1400, MOST_FRAMES = 16, BINS = 513;
constexpr double FRAME_MILLISECONDS = 10;

// A sawtooth with a little breath, through one resonance.
static void sing(double *samples) {
    double pitch = 130 + 80 * random_unit(), phase = 0, last = 0, before = 0;
    for (int at = 0; at < SAMPLES; at++) {
        phase += (pitch + at * 0.004) / RATE;
        phase -= phase >= 1;
        samples[at] = 0.02 * (phase - 0.5) + 0.0005 * (random_unit() - 0.5) + 1.8 * last - 0.87 * before;
        before = last;
        last = samples[at];
    }
}

void work(int rounds) {
    static double heard[SAMPLES], sung[SAMPLES], envelope_bins[MOST_FRAMES][BINS], breath_bins[MOST_FRAMES][BINS];
    double times[MOST_FRAMES], rough[MOST_FRAMES], pitch[MOST_FRAMES], *envelope[MOST_FRAMES], *breath[MOST_FRAMES];
    for (int frame = 0; frame < MOST_FRAMES; frame++)
        envelope[frame] = envelope_bins[frame], breath[frame] = breath_bins[frame];
    DioOption dio;
    CheapTrickOption trick;
    D4COption d4c;
    InitializeDioOption(&dio);
    InitializeCheapTrickOption(RATE, &trick);
    InitializeD4COption(&d4c);
    dio.frame_period = FRAME_MILLISECONDS;
    int frames = GetSamplesForDIO(RATE, SAMPLES, FRAME_MILLISECONDS);
    REQUIRE(frames <= MOST_FRAMES && trick.fft_size / 2 + 1 == BINS);
    for (int round = 0; round < rounds; round++) {
        sing(heard);
        Dio(heard, SAMPLES, RATE, &dio, times, rough);
        StoneMask(heard, SAMPLES, RATE, times, rough, frames, pitch);
        CheapTrick(heard, SAMPLES, RATE, times, pitch, frames, &trick, envelope);
        D4C(heard, SAMPLES, RATE, times, pitch, frames, trick.fft_size, &d4c, breath);
        for (int frame = 0; frame < frames; frame++) pitch[frame] *= 1.25;
        Synthesis(pitch, frames, envelope, breath, trick.fft_size, FRAME_MILLISECONDS, RATE, SAMPLES, sung);
        observe_bytes(pitch, frames * sizeof *pitch);
        observe_bytes(sung, sizeof sung);
    }
}
