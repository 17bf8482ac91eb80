void put(int);
static int twice(int x) { return x + x; }
void forward(int x) { put(twice(x)); }
void product(int *c, const int *a, const int *b, int n) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j < n; j++)
            for (int k = 0; k < n; k++) c[i * n + j] += a[i * n + k] * b[k * n + j];
}
