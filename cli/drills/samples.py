"""The code that drills compile."""

_SHAPES = (
    "int f{0}(int *p, int n) {{ int s = {0}; while (n--) s += *p++; return s; }}",
    "int f{0}(int a, int b) {{ return a > {0} ? a * b : b - {0}; }}",
    "void f{0}(char *p) {{ while (*p) *p++ ^= {0}; }}",
    "int f{0}(int *p) {{ if (!p) return {0}; p[1] = p[0] + p[2]; return p[{0}]; }}",
)

_COLLATZ = "(int n) { int count = 0; for (; n != 1; count++) n = n % 2 ? 3 * n + 1 : n / 2; return count; }"
_LONG_SUM = "() { int s = 0; for (int i = 0; i < 200000; i++) s ^= i; return s; }"

# The compiler's own loop passes make this much larger than it need be, so any policy gains on it.
MATRIX_PRODUCT = """void product(int *c, const int *a, const int *b, int n) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j < n; j++)
            for (int k = 0; k < n; k++) c[i * n + j] += a[i * n + k] * b[k * n + j];
}
"""
PROGRAM = f"""int printf(const char *, ...);
volatile int start = 27;
__attribute__((noinline)) {MATRIX_PRODUCT}
__attribute__((noinline)) static int steps{_COLLATZ}
static int twice(int x) {{ return x + x; }}
int matrix[] = {{1, 2, 3, 4}}, square[4];
int main(void) {{
    product(square, matrix, matrix, 2);
    printf("%d %d %d", steps(start), steps(twice(start)), square[3]);
}}
"""
PROGRAM_OUTPUT = b"111 112 22"
# C++ that keeps clang busy for minutes, in little memory.
SLOW_SOURCE = "".join(f"constexpr int f{n}{_LONG_SUM} static_assert(!f{n}());\n" for n in range(2000))


def small_functions(count: int) -> str:
    return "".join(_SHAPES[number % len(_SHAPES)].format(number + 3) + "\n" for number in range(count))
