/* Dense matrices: a product, LU with pivoting, Cholesky, and triangular solves. */
#include <math.h>
#include "../harness.h"

enum { MOST = 64 };

ENTRY void multiply(int n, const double *a, const double *b, double *product, int transposed) {
    for (int row = 0; row < n; row++) {
        for (int column = 0; column < n; column++) product[row * n + column] = 0;
        for (int k = 0; k < n; k++)
            for (int column = 0; column < n; column++)
                product[row * n + column] += (transposed ? a[k * n + row] : a[row * n + k]) * b[k * n + column];
    }
}

ENTRY void factor_lu(int n, double *a, int *pivots) {
    for (int k = 0; k < n; k++) {
        int pivot = k;
        for (int row = k + 1; row < n; row++)
            if (fabs(a[row * n + k]) > fabs(a[pivot * n + k])) pivot = row;
        pivots[k] = pivot;
        for (int column = 0; column < n; column++) {
            double held = a[k * n + column];
            a[k * n + column] = a[pivot * n + column];
            a[pivot * n + column] = held;
        }
        for (int row = k + 1; row < n; row++) {
            a[row * n + k] /= a[k * n + k];
            for (int column = k + 1; column < n; column++) a[row * n + column] -= a[row * n + k] * a[k * n + column];
        }
    }
}

ENTRY void solve_lu(int n, const double *lu, const int *pivots, double *x) {
    for (int row = 0; row < n; row++) {
        double held = x[pivots[row]];
        x[pivots[row]] = x[row];
        x[row] = held;
        for (int k = 0; k < row; k++) x[row] -= lu[row * n + k] * x[k];
    }
    for (int row = n - 1; row >= 0; row--) {
        for (int k = row + 1; k < n; k++) x[row] -= lu[row * n + k] * x[k];
        x[row] /= lu[row * n + row];
    }
}

ENTRY void factor_cholesky(int n, double *a) {
    for (int row = 0; row < n; row++)
        for (int column = 0; column <= row; column++) {
            double sum = a[row * n + column];
            for (int k = 0; k < column; k++) sum -= a[row * n + k] * a[column * n + k];
            a[row * n + column] = row == column ? sqrt(sum + 1) : sum / a[column * n + column];
        }
}

void work(int rounds) {
    static double a[MOST * MOST], gram[MOST * MOST], product[MOST * MOST];
    for (int round = 0; round < rounds; round++) {
        int n = MOST - round % 5 * 7, pivots[MOST];
        for (int at = 0; at < n * n; at++) a[at] = random_unit() - 0.5;
        multiply(n, a, a, gram, 1);
        multiply(n, a, gram, product, 0);
        factor_cholesky(n, gram);
        factor_lu(n, a, pivots);
        for (int side = 0; side < n / 4; side++) solve_lu(n, a, pivots, product + side * n);
        observe_bytes(gram, n * n * sizeof *gram);
        observe_bytes(product, n * n * sizeof *product);
    }
}
