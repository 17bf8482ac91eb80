/* Smoke on a grid: diffusion, a pressure solve by red-black relaxation, and advection. */
#include <stdlib.h>
#include "../harness.h"

typedef struct {
    int width, height;
    float *cells;
} Grid;
#define AT(grid, x, y) ((grid)->cells[(y) * (grid)->width + (x)])

ENTRY void diffuse(Grid *to, const Grid *from, float rate, int wraps) {
    for (int y = 1; y < from->height - 1; y++)
        for (int x = 0; x < from->width; x++) {
            float left = x > 0 ? AT(from, x - 1, y) : wraps ? AT(from, from->width - 1, y) : 0;
            float right = x < from->width - 1 ? AT(from, x + 1, y) : wraps ? AT(from, 0, y) : 0;
            float around = left + right + AT(from, x, y - 1) + AT(from, x, y + 1);
            AT(to, x, y) = AT(from, x, y) + rate * (around - 4 * AT(from, x, y));
        }
}

void relax(Grid *pressure, const Grid *source, int sweeps) {
    for (int sweep = 0; sweep < 2 * sweeps; sweep++)
        for (int y = 1; y < pressure->height - 1; y++)
            for (int x = 1 + (y + sweep) % 2; x < pressure->width - 1; x += 2)
                AT(pressure, x, y) = 0.25f * (AT(source, x, y) + AT(pressure, x - 1, y) + AT(pressure, x + 1, y) +
                                              AT(pressure, x, y - 1) + AT(pressure, x, y + 1));
}

ENTRY void project(Grid *u, Grid *v, Grid *pressure, Grid *divergence) {
    for (int y = 1; y < u->height - 1; y++)
        for (int x = 1; x < u->width - 1; x++)
            AT(divergence, x, y) = -0.5f * (AT(u, x + 1, y) - AT(u, x - 1, y) + AT(v, x, y + 1) - AT(v, x, y - 1));
    relax(pressure, divergence, 5);
    for (int y = 1; y < u->height - 1; y++)
        for (int x = 1; x < u->width - 1; x++) {
            AT(u, x, y) -= 0.5f * (AT(pressure, x + 1, y) - AT(pressure, x - 1, y));
            AT(v, x, y) -= 0.5f * (AT(pressure, x, y + 1) - AT(pressure, x, y - 1));
        }
}

static float clamp(float value, float high) { return value < 0.5f ? 0.5f : value > high ? high : value; }

ENTRY void advect(Grid *to, const Grid *from, const Grid *u, const Grid *v) {
    for (int y = 1; y < to->height - 1; y++)
        for (int x = 1; x < to->width - 1; x++) {
            float back_x = clamp(x - AT(u, x, y), to->width - 1.5f), back_y = clamp(y - AT(v, x, y), to->height - 1.5f);
            int left = (int)back_x, top = (int)back_y;
            float s = back_x - left, t = back_y - top;
            AT(to, x, y) = (1 - t) * ((1 - s) * AT(from, left, top) + s * AT(from, left + 1, top)) +
                           t * ((1 - s) * AT(from, left, top + 1) + s * AT(from, left + 1, top + 1));
        }
}

void work(int rounds) {
    enum { U, V, SMOKE, SPARE, PRESSURE, DIVERGENCE, GRIDS };
    Grid grids[GRIDS];
    int width = 110 + random_below(8), height = 90 + random_below(8);
    for (int grid = 0; grid < GRIDS; grid++) {
        grids[grid] = (Grid){width, height, malloc(width * height * sizeof(float))};
        REQUIRE(grids[grid].cells);
        for (int at = 0; at < width * height; at++) grids[grid].cells[at] = (float)random_unit();
    }
    for (int round = 0; round < rounds; round++) {
        for (int field = U; field <= SMOKE; field++) {
            for (int gust = 0; gust < 20; gust++)
                grids[field].cells[random_below(width * height)] = random_below(9) - 4;
            diffuse(&grids[SPARE], &grids[field], 0.1f, round & 1);
            if (field == SMOKE) advect(&grids[field], &grids[SPARE], &grids[U], &grids[V]);
            else diffuse(&grids[field], &grids[SPARE], 0.05f, round & 1);
        }
        project(&grids[U], &grids[V], &grids[PRESSURE], &grids[DIVERGENCE]);
        observe_bytes(grids[SMOKE].cells, width * height * sizeof(float));
    }
    for (int grid = 0; grid < GRIDS; grid++) free(grids[grid].cells);
}
