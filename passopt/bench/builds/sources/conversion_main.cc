// Numbers to text in every form, and back.
#include <cstdio>
#include <cstring>

#include "double-to-string.h"
#include "sample.h"
#include "string-to-double.h"

using namespace double_conversion;

int main() {
    const auto &writer = DoubleToStringConverter::EcmaScriptConverter();
    StringToDoubleConverter reader(StringToDoubleConverter::ALLOW_HEX, 0, -1, "Infinity", "NaN");
    uint64_t bits = 1;
    unsigned sum = 0;
    for (int n = 0, used; n < 20000; n++) {
        char text[400];
        double value;
        bits = bits * 6364136223846793005 + 1442695040888963407;
        std::memcpy(&value, &bits, sizeof value);
        if (value != value) continue;
        StringBuilder builder(text, sizeof text);
        writer.ToShortest(value, &builder);
        if (reader.StringToDouble(text, builder.position(), &used) != value) return 1;
        writer.ToShortestSingle(reader.StringToFloat(text, used, &used), &builder);
        writer.ToExponential(value, n % 30, &builder);
        writer.ToPrecision(value, 1 + n % 25, &builder);
        writer.ToFixed(double(bits >> n % 64) / 1000, n % 20, &builder);
        sum = sum * 31 + checksum(text, builder.position());
        if (reader.StringToDouble("0x1F", 4, &used) != 31) return 2;
    }
    std::printf("%x\n", sum);
}
