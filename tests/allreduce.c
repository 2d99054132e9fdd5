/* Each rank prints its node, and the sum of one plus every rank. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static const char *variable(const char *name) { return getenv(name) ? getenv(name) : "-"; }

int main(int argc, char **argv) {
    int rank, sum, length;
    char host[MPI_MAX_PROCESSOR_NAME];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Get_processor_name(host, &length);
    int own = rank + 1;
    MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%s %s %d %s %s\n", host, variable("RACCOON_NODE"), sum, variable("OMP_NUM_THREADS"), variable("MINE"));
    fflush(stdout);
    MPI_Finalize();
    return 0;
}
