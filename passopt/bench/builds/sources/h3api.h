/* H3's build would only fill in the version numbers, which nothing here reads. */
#include "h3api.h.in"
