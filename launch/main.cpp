#include "launch/environment.h"
#include "launch/program.h"

int main(int argc, char** argv) {
  using namespace switchyard::launch;
  return finish_process(run_program(argc, argv));
}
