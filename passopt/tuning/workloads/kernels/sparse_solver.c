/* BiCGSTAB on a sparse matrix in compressed rows, with a Gauss-Seidel preconditioner. */
#include "../harness.h"

enum { SIZE = 3000, MOST_IN_ROW = 14, ITERATIONS = 3 };
typedef struct {
    int size, starts[SIZE + 1], diagonals[SIZE], columns[SIZE * MOST_IN_ROW];
    double values[SIZE * MOST_IN_ROW];
} Matrix;

ENTRY void multiply(const Matrix *matrix, const double *x, double *product) {
    for (int row = 0; row < matrix->size; row++) {
        product[row] = 0;
        for (int at = matrix->starts[row]; at < matrix->starts[row + 1]; at++)
            product[row] += matrix->values[at] * x[matrix->columns[at]];
    }
}

ENTRY void precondition(const Matrix *matrix, const double *residual, double *z) {
    for (int row = 0; row < matrix->size; row++) {
        double sum = residual[row];
        for (int at = matrix->starts[row]; at < matrix->diagonals[row]; at++)
            sum -= matrix->values[at] * z[matrix->columns[at]];
        z[row] = sum / matrix->values[matrix->diagonals[row]];
    }
    for (int row = matrix->size - 1; row >= 0; row--) {
        double sum = 0;
        for (int at = matrix->diagonals[row] + 1; at < matrix->starts[row + 1]; at++)
            sum += matrix->values[at] * z[matrix->columns[at]];
        z[row] -= sum / matrix->values[matrix->diagonals[row]];
    }
}

static double dot(const double *a, const double *b, int size) {
    double sum = 0;
    for (int at = 0; at < size; at++) sum += a[at] * b[at];
    return sum;
}

static void add_scaled(double *to, const double *a, double scale, const double *b, int size) {
    for (int at = 0; at < size; at++) to[at] = a[at] + scale * b[at];
}

ENTRY double solve(const Matrix *matrix, const double *b, double *x) {
    static double r[SIZE], p[SIZE], v[SIZE], t[SIZE], z[SIZE];
    int size = matrix->size;
    for (int at = 0; at < size; at++) x[at] = 0, p[at] = r[at] = b[at];
    double rho = dot(b, r, size);
    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        precondition(matrix, p, z);
        multiply(matrix, z, v);
        double alpha = rho / dot(b, v, size);
        add_scaled(x, x, alpha, z, size);
        add_scaled(r, r, -alpha, v, size);
        precondition(matrix, r, z);
        multiply(matrix, z, t);
        double omega = dot(t, r, size) / dot(t, t, size), old_rho = rho;
        add_scaled(x, x, omega, z, size);
        add_scaled(r, r, -omega, t, size);
        rho = dot(b, r, size);
        add_scaled(p, p, -omega, v, size);
        add_scaled(p, r, rho / old_rho * alpha / omega, p, size);
    }
    return dot(r, r, size);
}

static void fill_matrix(Matrix *matrix) {
    int count = 0;
    matrix->size = SIZE - random_below(8);
    for (int row = 0; row < matrix->size; row++) {
        int before = row ? 1 + random_below(6) : 0, after = row < matrix->size - 1 ? 1 + random_below(7) : 0;
        matrix->diagonals[row] = count + before;
        for (int at = -before; at <= after; at++, count++) {
            int room = at < 0 ? row : matrix->size - 1 - row, gap = 1 + random_skewed(room);
            matrix->columns[count] = at < 0 ? row - gap : at > 0 ? row + gap : row;
            matrix->values[count] = at ? -random_unit() : 0.6 * (before + after) + 0.3;
        }
        matrix->starts[row + 1] = count;
    }
}

void work(int rounds) {
    static Matrix matrix;
    static double b[SIZE], x[SIZE];
    fill_matrix(&matrix);
    for (int round = 0; round < rounds; round++) {
        for (int at = 0; at < matrix.size; at++) b[at] = random_unit();
        double error = solve(&matrix, b, x);
        REQUIRE(error < dot(b, b, matrix.size));
        observe_double(error);
        observe_bytes(x, sizeof x);
    }
}
