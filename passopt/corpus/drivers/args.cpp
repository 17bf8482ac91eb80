// Instantiates flags, values, lists and the help text of a small command.
#include <args.hxx>

int main(int count, char **words) {
    args::ArgumentParser parser("Copies files.");
    args::HelpFlag help(parser, "help", "show this text", {'h', "help"});
    args::ValueFlag<int> jobs(parser, "N", "files at a time", {'j'}, 1);
    args::PositionalList<std::string> files(parser, "FILE", "what to copy");
    try {
        parser.ParseCLI(count, words);
    } catch (const args::Error &error) {
        std::cerr << error.what() << '\n' << parser;
        return 2;
    }
    for (const std::string &file : files) std::cout << file << ' ' << *jobs << '\n';
}
