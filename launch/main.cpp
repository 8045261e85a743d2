#include "launch/program.h"

int main(int argc, char** argv) { return switchyard::launch::run_program(argc, argv); }
