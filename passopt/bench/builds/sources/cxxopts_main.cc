// Parses a command line, prints the help, and catches the error of a bad value.
#include <cstdio>

#include <cxxopts.hpp>

int main() {
    cxxopts::Options options("copy", "Copies files.");
    options.add_options()("j,jobs", "files at a time", cxxopts::value<int>()->default_value("1"));
    options.add_options()("v,verbose", "say more");
    const char *good[] = {"copy", "-v", "--jobs=12", "a.txt"}, *bad[] = {"copy", "-j", "many"};
    cxxopts::ParseResult given = options.parse(4, good);
    int jobs = given["jobs"].as<int>();
    if (jobs != 12 || given.count("verbose") > 5 || given.unmatched().at(0) != "a.txt") return 1;
    std::printf("%d %zu\n%s", jobs, given.count("verbose"), options.help().c_str());
    try {
        options.parse(3, bad);
    } catch (const std::exception &error) {
        return std::puts(error.what()) < 0;
    }
    return 2;
}
