void put(int);
#define BODY { for (int i = 0; i < n; i++) { put(i * 3); put(i ^ n); put(n - i); } }
static void __attribute__((noinline)) left(int n) BODY
static void __attribute__((noinline)) right(int n) BODY
void both(int n) { left(n); right(n + 1); }
