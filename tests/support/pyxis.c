/* Stands in for pyxis, the SPANK plugin that runs a step's tasks in a container.
 *
 * In plugstack.conf:  required pyxis.so SCRIPT ROOT
 * SCRIPT mounts the container's file system on ROOT, once for each node of a step, in a private mount namespace.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <slurm/spank.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

SPANK_PLUGIN(pyxis, 1)

enum { IMAGE, MOUNTS, WORKDIR, KEPT, MOUNT_HOME, NO_MOUNT_HOME };

static char *given[] = {[IMAGE] = "", [MOUNTS] = "", [WORKDIR] = "/", [KEPT] = ""};
static int mount_home = 1, mounted = 0;

static int take(int option, const char *value, int remote) {
    if (option == MOUNT_HOME || option == NO_MOUNT_HOME)
        mount_home = option == MOUNT_HOME;
    else
        given[option] = strdup(value);
    return 0;
}

struct spank_option spank_options[] = {
    {"container-image", "PATH", "the image to run in", 1, IMAGE, take},
    {"container-mounts", "SRC[:DST[:FLAGS]][,...]", "what to mount in it", 1, MOUNTS, take},
    {"container-workdir", "PATH", "the working directory in it", 1, WORKDIR, take},
    {"container-env", "NAME[,...]", "variables whose value in the job wins over the image's", 1, KEPT, take},
    {"container-mount-home", NULL, "mount the home folder", 0, MOUNT_HOME, take},
    {"no-container-mount-home", NULL, "do not mount the home folder", 0, NO_MOUNT_HOME, take},
    SPANK_OPTIONS_TABLE_END,
};

static int fail(const char *what) {
    slurm_error("pyxis: %s: %s", what, strerror(errno));
    return -1;
}

/* Runs a command, and passes what it prints on to srun. */
static int run(char *const command[]) {
    int ends[2], status;
    if (pipe(ends)) return fail("pipe");
    pid_t child = fork();
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        execve(command[0], command, (char *[]){"PATH=/usr/bin:/bin", NULL});
        _exit(127);
    }
    close(ends[1]);
    FILE *said = fdopen(ends[0], "r");
    for (char line[1024]; fgets(line, sizeof line, said);) slurm_error("pyxis: %s", strtok(line, "\n") ?: "");
    fclose(said);
    return child > 0 && waitpid(child, &status, 0) == child && status == 0 ? 0 : -1;
}

int slurm_spank_user_init(spank_t job, int count, char **arguments) {
    if (!*given[IMAGE]) return 0;
    char home[PATH_MAX] = "";
    if (mount_home) spank_getenv(job, "HOME", home, sizeof home);
    /* slurmstepd forks the tasks from this thread, so they share the namespace. */
    if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL)) return fail("unshare");
    mounted = run((char *[]){arguments[0], arguments[1], given[IMAGE], home, given[MOUNTS], NULL}) == 0;
    return 0; /* only a task's failure fails the job */
}

static int is_kept(const char *name) {
    char *rest = strdupa(given[KEPT]);
    for (char *listed; (listed = strsep(&rest, ","));)
        if (strcmp(listed, name) == 0) return 1;
    return 0;
}

static void copy_variable(spank_t task, const char *from, const char *to) {
    char value[32];
    if (spank_getenv(task, from, value, sizeof value) == ESPANK_SUCCESS) spank_setenv(task, to, value, 1);
}

static int apply_variables(spank_t task) {
    FILE *variables = fopen("/.environment", "r");
    if (!variables) return fail("the image's variables");
    for (char line[4096]; fgets(line, sizeof line, variables);) {
        char *value = strtok(line, "\n"), *name = strsep(&value, "=");
        spank_setenv(task, name, value, !is_kept(name));
        if (strcmp(name, "PYTORCH_VERSION") == 0) {
            copy_variable(task, "SLURM_PROCID", "RANK");
            copy_variable(task, "SLURM_LOCALID", "LOCAL_RANK");
        }
    }
    return fclose(variables);
}

int slurm_spank_task_init(spank_t task, int count, char **arguments) {
    if (!*given[IMAGE]) return 0;
    if (!mounted) return -1;
    if (chroot(arguments[1])) return fail(arguments[1]);
    if (chdir(given[WORKDIR])) return fail(given[WORKDIR]);
    spank_setenv(task, "PWD", given[WORKDIR], 1);
    return apply_variables(task);
}
