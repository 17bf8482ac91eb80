// Instantiates maps, sets, queues, sorting and string streams, on the shortest routes through a graph.
#include <algorithm>
#include <map>
#include <queue>
#include <set>
#include <sstream>
#include <stdexcept>
#include <unordered_map>
#include <vector>

using Stop = std::pair<long, std::string>;
using Graph = std::unordered_map<std::string, std::vector<Stop>>;

Graph read_graph(const std::string &text) {
    Graph graph;
    std::istringstream lines(text);
    std::string from, to;
    for (long length; lines >> from >> to >> length;) {
        if (length < 0) throw std::domain_error("the road from " + from + " is " + std::to_string(length) + " long");
        graph[from].emplace_back(length, to);
        graph[to].emplace_back(length, from);
    }
    return graph;
}

std::map<std::string, long> distances(const Graph &graph, const std::string &start) {
    std::map<std::string, long> known;
    std::priority_queue<Stop, std::vector<Stop>, std::greater<>> open;
    for (open.emplace(0, start); !open.empty();) {
        Stop stop = open.top();
        open.pop();
        if (!known.emplace(stop.second, stop.first).second) continue;
        for (const auto &[length, next] : graph.at(stop.second)) open.emplace(stop.first + length, next);
    }
    return known;
}

std::string routes(const std::string &text, const std::string &start) {
    Graph graph = read_graph(text);
    std::set<std::string> unreached;
    for (const auto &town : graph) unreached.insert(town.first);
    std::vector<Stop> stops;
    for (const auto &[town, length] : distances(graph, start)) {
        unreached.erase(town);
        stops.emplace_back(length, town);
    }
    std::sort(stops.begin(), stops.end());
    std::ostringstream report;
    for (const auto &[length, town] : stops) report << town << ": " << length << '\n';
    for (const std::string &town : unreached) report << town << ": no route\n";
    return report.str();
}
