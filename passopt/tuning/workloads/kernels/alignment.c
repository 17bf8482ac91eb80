/* Dynamic programming: local alignment with affine gaps, edit distance, Viterbi decoding and a knapsack. */
#include "../harness.h"

enum { LENGTH = 200, STATES = 12, CAPACITY = 3000, ITEMS = 60, GAP_OPEN = 5, GAP_EXTEND = 1 };
typedef struct {
    int score, row, column;
} Hit;

static int larger(int a, int b) { return a > b ? a : b; }

ENTRY Hit align_locally(const uint8_t *query, int rows, const uint8_t *target, int columns, const int8_t scores[4][4]) {
    int best[LENGTH + 1] = {0}, gap_above[LENGTH + 1] = {0};
    Hit hit = {0};
    for (int row = 0; row < rows; row++) {
        int diagonal = 0, gap_left = 0;
        for (int column = 1; column <= columns; column++) {
            gap_above[column] = larger(gap_above[column] - GAP_EXTEND, best[column] - GAP_OPEN);
            gap_left = larger(gap_left - GAP_EXTEND, best[column - 1] - GAP_OPEN);
            int score = larger(diagonal + scores[query[row]][target[column - 1]], 0);
            diagonal = best[column];
            best[column] = larger(score, larger(gap_left, gap_above[column]));
            if (best[column] > hit.score) hit = (Hit){best[column], row, column};
        }
    }
    return hit;
}

ENTRY int edit_distance(const uint8_t *a, int rows, const uint8_t *b, int columns) {
    static int cost[LENGTH + 1][LENGTH + 1];
    for (int row = 0; row <= rows; row++) cost[row][0] = row;
    for (int column = 0; column <= columns; column++) cost[0][column] = column;
    for (int row = 1; row <= rows; row++)
        for (int column = 1; column <= columns; column++) {
            int least = cost[row - 1][column - 1] + (a[row - 1] != b[column - 1]);
            if (cost[row - 1][column] + 1 < least) least = cost[row - 1][column] + 1;
            if (cost[row][column - 1] + 1 < least) least = cost[row][column - 1] + 1;
            cost[row][column] = least;
        }
    return cost[rows][columns];
}

ENTRY void viterbi(const uint8_t *seen, int count, int states, float moves[][STATES], float emits[][4], uint8_t *path) {
    static float likely[LENGTH + 1][STATES];
    static uint8_t came_from[LENGTH][STATES];
    for (int step = 0; step < count; step++)
        for (int to = 0; to < states; to++) {
            float best = -1e30f;
            for (int from = 0; from < states; from++)
                if (likely[step][from] + moves[from][to] > best) {
                    best = likely[step][from] + moves[from][to];
                    came_from[step][to] = from;
                }
            likely[step + 1][to] = best + emits[to][seen[step]];
        }
    for (int step = count - 1, state = 0; step >= 0; state = came_from[step--][state]) path[step] = state;
}

ENTRY int knapsack(const int *weights, const int *values, int items, int capacity) {
    int best[CAPACITY + 1] = {0};
    for (int item = 0; item < items; item++)
        for (int room = capacity; room >= weights[item]; room--)
            best[room] = larger(best[room], best[room - weights[item]] + values[item]);
    return best[capacity];
}

void work(int rounds) {
    static const int8_t scores[4][4] = {{3, -3, -1, -3}, {-3, 3, -3, -1}, {-1, -3, 3, -3}, {-3, -1, -3, 3}};
    float moves[STATES][STATES], emits[STATES][4];
    for (int state = 0; state < STATES; state++) {
        for (int to = 0; to < STATES; to++) moves[state][to] = (float)(-3 * random_unit());
        for (int symbol = 0; symbol < 4; symbol++) emits[state][symbol] = (float)(-4 * random_unit());
    }
    for (int round = 0; round < rounds; round++) {
        uint8_t query[LENGTH], mutant[LENGTH], path[LENGTH];
        int weights[ITEMS], values[ITEMS], rows = LENGTH - random_below(20), columns = 0;
        for (int at = 0; at < rows; at++) {
            query[at] = random_below(4);
            if (random_below(12)) mutant[columns++] = random_below(8) ? query[at] : random_below(4);
        }
        for (int at = 0; at < ITEMS; at++) weights[at] = 10 + random_below(200), values[at] = random_below(1000);
        Hit hit = align_locally(query, rows, mutant, columns, scores);
        observe_bytes(&hit, sizeof hit);
        observe(edit_distance(query, rows, mutant, columns));
        viterbi(query, rows, STATES - round % 3, moves, emits, path);
        observe_bytes(path, rows);
        observe(knapsack(weights, values, ITEMS, CAPACITY - round % 100));
    }
}
