/* Preloaded into a workload's command. In the program being profiled, a timer notes where it is running.
 * At exit the addresses are appended to the file PASSOPT_SAMPLES; 0 stands for time outside the program.
 * The shared libraries in PASSOPT_LIBRARIES, each followed by a slash, count as part of the program. The top bits of
 * an address number its image: 0 for the executable, then the libraries in that order. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

enum { CAPACITY = 1 << 22, STACK_WORDS = 256, MOST_IMAGES = 1024, IMAGE_SHIFT = 48 };

static uint64_t samples[CAPACITY];
static unsigned long taken;
static struct image { uint64_t shift; uintptr_t start, end; } images[MOST_IMAGES];
static int image_count;
static const char *destination;
static pid_t owner;
static timer_t timer;
static clockid_t sampled_clock;
static struct timespec step;

/* Returns the address as it is recorded, or 0 if it is not in the program's code. */
static uint64_t in_program(uintptr_t address) {
    for (const struct image *image = images; image < images + image_count; image++)
        if (address >= image->start && address < image->end) return address + image->shift;
    return 0;
}

static void note(int number, siginfo_t *information, void *opaque) {
    const mcontext_t *machine = &((ucontext_t *)opaque)->uc_mcontext;
#ifdef __x86_64__
    uintptr_t address = machine->gregs[REG_RIP], stack = machine->gregs[REG_RSP];
#else
    uintptr_t address = in_program(machine->pc) ? machine->pc : machine->regs[30], stack = machine->sp;
#endif
    /* In a library, charge the nearest return address. Only the rest of this page is sure to be there. */
    const uintptr_t *word = (const uintptr_t *)(stack & ~(uintptr_t)7);
    for (int left = STACK_WORDS; !in_program(address) && left; left--) {
        address = *word++;
        if ((uintptr_t)word % 4096 == 0) break;
    }
    unsigned long slot = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED);
    if (slot < CAPACITY) samples[slot] = in_program(address);
}

/* Returns the place of a library's name in the list, from 1, or 0 if it is not there. */
static uint64_t number_of(const char *path, const char *list) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    size_t length = strlen(name);
    for (uint64_t number = 1; list && (slash = strchr(list, '/')); number++, list = slash + 1)
        if (slash == list + length && !memcmp(list, name, length)) return number;
    return 0;
}

static int find_code(struct dl_phdr_info *found, size_t size, void *libraries) {
    uint64_t number = image_count ? number_of(found->dlpi_name, libraries) : 0; /* the executable comes first */
    if (image_count && !number) return 0;
    struct image *image = &images[image_count++];
    image->shift = (number << IMAGE_SHIFT) - found->dlpi_addr;
    for (const ElfW(Phdr) *part = found->dlpi_phdr; part < found->dlpi_phdr + found->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && part->p_flags & PF_X) {
            image->start = found->dlpi_addr + part->p_vaddr;
            image->end = image->start + part->p_memsz;
        }
    return image_count == MOST_IMAGES;
}

static void arm(void) {
    /* Ignored by default, so one that is pending cannot kill a program that the workload goes on to execute. */
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGURG};
    taken = 0;
    if (timer_create(sampled_clock, &event, &timer)) return;
    owner = getpid();
    timer_settime(timer, 0, &(struct itimerspec){step, step}, NULL);
}

__attribute__((constructor)) static void start(void) {
    struct stat wanted, running;
    const char *program = getenv("PASSOPT_PROGRAM"), *period = getenv("PASSOPT_PERIOD_NS");
    destination = getenv("PASSOPT_SAMPLES");
    if (!program || !period || !destination || stat(program, &wanted) || stat("/proc/self/exe", &running)) return;
    if (wanted.st_dev != running.st_dev || wanted.st_ino != running.st_ino) return;
    dl_iterate_phdr(find_code, getenv("PASSOPT_LIBRARIES"));
    struct sigaction action = {.sa_sigaction = note, .sa_flags = SA_SIGINFO | SA_RESTART};
    step.tv_nsec = atol(period);
    sampled_clock = getenv("PASSOPT_CPU_CLOCK") ? CLOCK_PROCESS_CPUTIME_ID : CLOCK_MONOTONIC;
    if (sigaction(SIGURG, &action, NULL)) return;
    pthread_atfork(NULL, NULL, arm); /* a child inherits no timer */
    arm();
}

__attribute__((destructor)) static void finish(void) {
    if (owner != getpid()) return;
    timer_delete(timer);
    int file = open(destination, O_WRONLY | O_CREAT | O_APPEND, 0600);
    if (file >= 0 && write(file, samples, sizeof *samples * (taken < CAPACITY ? taken : CAPACITY)) >= 0) close(file);
}
