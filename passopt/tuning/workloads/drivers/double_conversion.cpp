// double-conversion prints numbers in three styles and reads them back.
#include <double-conversion.h>
#include "../harness.h"

using namespace double_conversion;

void work(int rounds) {
    static const double scales[] = {1, 1e3, 1e-4, 1e9, 1e-30, 1e40};
    const DoubleToStringConverter &printer = DoubleToStringConverter::EcmaScriptConverter();
    StringToDoubleConverter reader(StringToDoubleConverter::NO_FLAGS, 0, 0, "Infinity", "NaN");
    for (int round = 0; round < rounds; round++)
        for (int number = 0; number < 120; number++) {
            char text[128];
            double value = number % 5 ? (random_unit() - 0.3) * scales[random_below(6)] : random_below(100000) / 100.0;
            StringBuilder builder(text, sizeof text);
            int style = number % 4, used;
            REQUIRE(style < 2    ? printer.ToShortest(value, &builder)
                    : style == 2 ? printer.ToFixed(value, 6, &builder)
                                 : printer.ToPrecision(value, 12, &builder));
            int length = builder.position();
            double back = reader.StringToDouble(builder.Finalize(), length, &used);
            REQUIRE(used == length && (style >= 2 || back == value));
            observe_bytes(text, length);
            observe_double(back);
        }
}
