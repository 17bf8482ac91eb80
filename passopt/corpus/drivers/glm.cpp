// Instantiates matrix, quaternion, noise and colour code in single and double precision.
#define GLM_ENABLE_EXPERIMENTAL
#include <glm/glm.hpp>
#include <glm/gtc/color_space.hpp>
#include <glm/gtc/matrix_inverse.hpp>
#include <glm/gtc/matrix_transform.hpp>
#include <glm/gtc/noise.hpp>
#include <glm/gtc/quaternion.hpp>
#include <glm/gtx/euler_angles.hpp>
#include <glm/gtx/matrix_decompose.hpp>

template <typename T> struct Scene {
    using Vector = glm::vec<3, T>;
    using Matrix = glm::mat<4, 4, T>;
    using Rotation = glm::qua<T>;

    static Matrix camera(Vector eye, Vector centre, Vector up, T angle, T aspect) {
        return glm::perspective(angle, aspect, T(0.1), T(100)) * glm::lookAt(eye, centre, up);
    }
    static Matrix place(const Matrix &parent, Vector offset, Vector axis, T angle, Vector size) {
        return glm::scale(glm::rotate(glm::translate(parent, offset), angle, axis), size);
    }
    static Vector pick(Vector pixel, const Matrix &model, const Matrix &projection, glm::vec<4, T> viewport) {
        return glm::unProject(pixel, model, projection, viewport);
    }
    static bool split(const Matrix &matrix, Vector &size, Rotation &rotation, Vector &offset) {
        Vector skew;
        glm::vec<4, T> perspective;
        return glm::decompose(matrix, size, rotation, offset, skew, perspective);
    }
    static Matrix normals(const Matrix &model) { return glm::inverseTranspose(model); }
    static Matrix blend(Rotation from, Rotation to, T part) { return glm::mat4_cast(glm::slerp(from, to, part)); }
    static Vector angles(const Matrix &matrix) { return glm::eulerAngles(glm::quat_cast(matrix)); }
    static Matrix turn(Vector angles) { return glm::yawPitchRoll(angles.x, angles.y, angles.z); }
    static T terrain(Vector point) { return glm::perlin(point) + glm::simplex(point); }
    static Vector shade(Vector ray, Vector normal, T index) {
        return glm::convertLinearToSRGB(glm::refract(ray, normal, index) + glm::reflect(ray, normal));
    }
};

template struct Scene<float>;
template struct Scene<double>;
