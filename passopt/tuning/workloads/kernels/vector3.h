struct Vector {
    double x, y, z;

    Vector operator+(const Vector &other) const { return {x + other.x, y + other.y, z + other.z}; }
    Vector operator-(const Vector &other) const { return {x - other.x, y - other.y, z - other.z}; }
    Vector operator*(double scale) const { return {x * scale, y * scale, z * scale}; }
    Vector &operator+=(const Vector &other) { return *this = *this + other; }
    Vector &operator-=(const Vector &other) { return *this = *this - other; }
    double dot(const Vector &other) const { return x * other.x + y * other.y + z * other.z; }
    Vector unit() const { return *this * (1 / __builtin_sqrt(dot(*this))); }
};
