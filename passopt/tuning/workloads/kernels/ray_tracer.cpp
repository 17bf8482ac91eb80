// Spheres and a chequered floor, with shadows and reflections, behind virtual calls and bounding spheres.
#include "../harness.h"
#include "vector3.h"

constexpr int SIDE = 40, CLUSTERS = 6, IN_CLUSTER = 7, BOUNCES = 3;
constexpr double FAR = 1e9, NEAR = 1e-6;

struct Ray {
    Vector origin, direction;
};
struct Hit {
    double distance = FAR, shine = 0;
    Vector normal{}, colour{};
};

struct Shape {
    virtual void intersect(const Ray &ray, Hit &nearest) const = 0;
};

struct Sphere final : Shape {
    Vector centre, colour;
    double radius;

    double distance_along(const Ray &ray) const {
        Vector gap = centre - ray.origin;
        double along = gap.dot(ray.direction), square = along * along - gap.dot(gap) + radius * radius;
        if (square < 0) return FAR;
        double half = __builtin_sqrt(square);
        return along - half > NEAR ? along - half : along + half > NEAR ? along + half : FAR;
    }
    void intersect(const Ray &ray, Hit &nearest) const override {
        double distance = distance_along(ray);
        if (distance < nearest.distance)
            nearest = {distance, 0.4, (ray.origin + ray.direction * distance - centre) * (1 / radius), colour};
    }
};

struct Floor final : Shape {
    void intersect(const Ray &ray, Hit &nearest) const override {
        if (ray.direction.y > -1e-3) return;
        double distance = -ray.origin.y / ray.direction.y;
        if (distance < NEAR || distance >= nearest.distance) return;
        Vector point = ray.origin + ray.direction * distance;
        bool dark = (static_cast<long>(point.x + 1e6) + static_cast<long>(point.z + 1e6)) & 1;
        nearest = {distance, 0.2, {0, 1, 0}, dark ? Vector{0.2, 0.2, 0.3} : Vector{0.9, 0.9, 0.8}};
    }
};

struct Group final : Shape {
    Sphere bound;
    const Shape *members[IN_CLUSTER + CLUSTERS];
    int count = 0;

    void intersect(const Ray &ray, Hit &nearest) const override {
        if (bound.distance_along(ray) == FAR) return;
        for (int at = 0; at < count; at++) members[at]->intersect(ray, nearest);
    }
};

Vector trace(const Shape &scene, const Ray &ray, const Vector &light, int bounces) {
    Hit hit, shadow;
    scene.intersect(ray, hit);
    if (hit.distance == FAR) return Vector{0.4, 0.6, 0.9} * (1 - ray.direction.y / 2);
    Vector point = ray.origin + ray.direction * hit.distance;
    double facing = hit.normal.dot(light);
    if (facing > 0) scene.intersect({point, light}, shadow);
    Vector colour = hit.colour * (facing > 0 && shadow.distance == FAR ? 0.1 + facing : 0.1);
    if (bounces == 0) return colour;
    Ray mirrored{point, ray.direction - hit.normal * (2 * hit.normal.dot(ray.direction))};
    return colour * (1 - hit.shine) + trace(scene, mirrored, light, bounces - 1) * hit.shine;
}

static Vector random_vector() { return {random_unit(), random_unit(), random_unit()}; }

void work(int rounds) {
    static Sphere spheres[CLUSTERS][IN_CLUSTER];
    static Group clusters[CLUSTERS], scene;
    static Floor floor;
    static Vector picture[SIDE][SIDE];
    scene.bound.radius = 1e4;
    scene.members[scene.count++] = &floor;
    for (int at = 0; at < CLUSTERS; at++) {
        Group &cluster = clusters[at];
        cluster.bound.centre = {at % 3 * 3.0 - 3, 1.3, at / 3 * 3.0 + 5};
        cluster.bound.radius = 2;
        for (Sphere &sphere : spheres[at]) {
            sphere.centre = cluster.bound.centre + (random_vector() - Vector{0.5, 0.5, 0.5}) * 1.6;
            sphere.colour = random_vector();
            sphere.radius = 0.3 + 0.3 * random_unit();
            cluster.members[cluster.count++] = &sphere;
        }
        scene.members[scene.count++] = &cluster;
    }
    for (int round = 0; round < rounds; round++) {
        Vector eye = random_vector() + Vector{-0.5, 1.5, 0}, light = (random_vector() + Vector{0, 1, -1}).unit();
        for (int y = 0; y < SIDE; y++)
            for (int x = 0; x < SIDE; x++)
                picture[y][x] =
                    trace(scene, {eye, Vector{x - SIDE / 2.0, SIDE / 3.0 - y, SIDE * 0.8}.unit()}, light, BOUNCES);
        observe_bytes(picture, sizeof picture);
    }
}
