// A road network: shortest paths with a heap, breadth-first search, and a spanning forest by union-find.
#include "../harness.h"

constexpr int SIDE = 64, NODES = SIDE * SIDE, MOST_EDGES = 6 * NODES, FAR = 1 << 30;

template <typename Item> struct Span {
    const Item *first, *last;
    const Item *begin() const { return first; }
    const Item *end() const { return last; }
};

template <typename Item, int Capacity> class Heap {
  public:
    bool empty() const { return count == 0; }
    void push(Item item) {
        int at = count++;
        for (; at > 0 && item < items[(at - 1) / 2]; at = (at - 1) / 2) items[at] = items[(at - 1) / 2];
        items[at] = item;
    }
    Item pop() {
        Item least = items[0], moving = items[--count];
        int at = 0;
        for (int child = 1; child < count; at = child, child = 2 * at + 1) {
            if (child + 1 < count && items[child + 1] < items[child]) child++;
            if (!(items[child] < moving)) break;
            items[at] = items[child];
        }
        items[at] = moving;
        return least;
    }

  private:
    Item items[Capacity];
    int count = 0;
};

struct Edge {
    int to, length;
    bool operator<(const Edge &other) const { return length < other.length; }
};

struct Graph {
    int starts[NODES + 1];
    Edge edges[MOST_EDGES];
    Span<Edge> from(int node) const { return {edges + starts[node], edges + starts[node + 1]}; }
};

ENTRY void shortest_paths(const Graph &graph, int source, int *distances) {
    static Heap<Edge, MOST_EDGES> frontier;
    for (int node = 0; node < NODES; node++) distances[node] = FAR;
    distances[source] = 0;
    frontier.push({source, 0});
    while (!frontier.empty()) {
        Edge nearest = frontier.pop();
        if (nearest.length > distances[nearest.to]) continue;
        for (const Edge &edge : graph.from(nearest.to))
            if (nearest.length + edge.length < distances[edge.to]) {
                distances[edge.to] = nearest.length + edge.length;
                frontier.push({edge.to, distances[edge.to]});
            }
    }
}

ENTRY void count_hops(const Graph &graph, int source, int *hops) {
    static int queue[NODES];
    for (int node = 0; node < NODES; node++) hops[node] = -1;
    hops[queue[0] = source] = 0;
    for (int head = 0, tail = 1; head < tail; head++)
        for (const Edge &edge : graph.from(queue[head]))
            if (hops[edge.to] < 0) hops[queue[tail++] = edge.to] = hops[queue[head]] + 1;
}

static int root_of(int *parents, int node) {
    while (parents[node] != node) node = parents[node] = parents[parents[node]];
    return node;
}

// The number of pieces that are left without the edges longer than `longest`.
ENTRY int count_pieces(const Graph &graph, int longest) {
    static int parents[NODES], sizes[NODES];
    int pieces = NODES;
    for (int node = 0; node < NODES; node++) parents[node] = node, sizes[node] = 1;
    for (int node = 0; node < NODES; node++)
        for (const Edge &edge : graph.from(node)) {
            if (edge.length > longest) continue;
            int a = root_of(parents, node), b = root_of(parents, edge.to);
            if (a == b) continue;
            int larger = sizes[a] < sizes[b] ? b : a, smaller = a + b - larger;
            parents[smaller] = larger;
            sizes[larger] += sizes[smaller];
            pieces--;
        }
    return pieces;
}

void work(int rounds) {
    static Graph graph;
    static int answers[NODES];
    static const int steps[] = {1, NODES - 1, SIDE, NODES - SIDE, SIDE + 1};
    int count = 0;
    for (int node = 0; node < NODES; graph.starts[++node] = count) {
        for (int step : steps)
            if (random_below(5)) graph.edges[count++] = {(node + step) % NODES, 1 + random_below(100)};
        if (!random_below(40)) graph.edges[count++] = {random_below(NODES), 200};
    }
    for (int round = 0; round < rounds; round++) {
        shortest_paths(graph, random_below(NODES), answers);
        observe_bytes(answers, sizeof answers);
        count_hops(graph, random_below(NODES), answers);
        observe_bytes(answers, sizeof answers);
        observe(count_pieces(graph, 20 + random_below(40)));
    }
}
