// Reads settings, and catches the error of a key that is given twice.
#include <cstdio>
#include <limits>
#include <sstream>

#include <cpptoml.h>

static std::shared_ptr<cpptoml::table> read(const char *text) {
    std::istringstream stream(text);
    return cpptoml::parser(stream).parse();
}

int main() {
    auto settings = read("name = \"caf\\u00e9\"\nsince = 2020-02-03\n[server]\nports = [0x50, 8_080]\nload = 2.5e-1\n");
    auto ports = settings->get_qualified_array_of<int64_t>("server.ports");
    double load = settings->get_qualified_as<double>("server.load").value_or(0);
    if (!ports || ports->size() > 5 || ports->at(0) + ports->at(1) != 8160 || load != 0.25) return 1;
    int year = settings->get_as<cpptoml::local_date>("since")->year;
    std::printf("%s %d\n", settings->get_as<std::string>("name")->c_str(), year);
    try {
        read("a = 1\na = 2\n");
    } catch (const cpptoml::parse_exception &error) {
        return std::puts(error.what()) < 0;
    }
    return 2;
}
