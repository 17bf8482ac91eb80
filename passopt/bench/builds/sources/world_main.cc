// Analyses a rising tone, and synthesises it again from coded parameters.
#include <cmath>
#include <cstdio>

#include "world/cheaptrick.h"
#include "world/codec.h"
#include "world/d4c.h"
#include "world/dio.h"
#include "world/harvest.h"
#include "world/stonemask.h"
#include "world/synthesis.h"

enum { RATE = 16000, LENGTH = 4000, FRAMES = 51, FFT = 1024, DIMENSIONS = 30 };

struct Table {
    double cells[FRAMES][FFT / 2 + 1], *rows[FRAMES];
    Table() { for (int n = 0; n < FRAMES; n++) rows[n] = cells[n]; }
};

static double sound[LENGTH], times[FRAMES], rough[FRAMES], refined[FRAMES], pitch[FRAMES];
static Table envelope, noise, coded;

int main() {
    DioOption dio;
    HarvestOption harvest;
    CheapTrickOption trick;
    D4COption d4c;
    InitializeDioOption(&dio);
    InitializeHarvestOption(&harvest);
    InitializeCheapTrickOption(RATE, &trick);
    InitializeD4COption(&d4c);
    for (int at = 0; at < LENGTH; at++)
        for (int overtone = 1; overtone < 20; overtone++)
            sound[at] += std::sin(2 * M_PI * overtone * (150 + at / 400.0) * at / RATE) / overtone / 4;
    for (unsigned at = 0, state = 1; at < LENGTH; at++) sound[at] += (state = state * 1103515245 + 12345) / 4e11;
    Dio(sound, LENGTH, RATE, &dio, times, rough);
    StoneMask(sound, LENGTH, RATE, times, rough, FRAMES, refined);
    Harvest(sound, LENGTH, RATE, &harvest, times, pitch);
    if (std::fabs(refined[FRAMES / 2] - 160) > 2 || std::fabs(pitch[FRAMES / 2] - 160) > 2) return 1;
    CheapTrick(sound, LENGTH, RATE, times, pitch, FRAMES, &trick, envelope.rows);
    D4C(sound, LENGTH, RATE, times, pitch, FRAMES, FFT, &d4c, noise.rows);
    CodeSpectralEnvelope(envelope.rows, FRAMES, RATE, FFT, DIMENSIONS, coded.rows);
    DecodeSpectralEnvelope(coded.rows, FRAMES, RATE, FFT, DIMENSIONS, envelope.rows);
    Synthesis(pitch, FRAMES, envelope.rows, noise.rows, FFT, 5, RATE, LENGTH, sound);
    for (int n = 0; n < FRAMES; n++) {
        if (!std::isfinite(sound[n * 70])) return 2;
        std::printf("%.4f %.4f %.5f\n", refined[n], pitch[n], sound[n * 70]);
    }
}
