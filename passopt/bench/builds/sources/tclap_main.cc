// Parses a command line, and catches the error of a bad value.
#include <cstdio>

#include <tclap/CmdLine.h>

int main() {
    TCLAP::CmdLine command("Copies files.", ' ', "1.0");
    TCLAP::ValueArg<int> jobs("j", "jobs", "files at a time", false, 1, "N", command);
    TCLAP::SwitchArg verbose("v", "verbose", "say more", command);
    command.setExceptionHandling(false);
    std::vector<std::string> good = {"copy", "-v", "--jobs", "12"}, bad = {"copy", "-j", "many"};
    command.parse(good);
    if (jobs.getValue() != 12 || good.size() > 5 || !verbose.getValue()) return 1;
    command.getOutput()->usage(command);
    command.reset();
    try {
        command.parse(bad);
    } catch (const TCLAP::ArgException &error) {
        return std::puts(error.error().c_str()) < 0;
    }
    return 2;
}
