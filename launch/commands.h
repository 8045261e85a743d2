// The subcommands of `switchyard`. Each takes the arguments after its name.
#pragma once

#include <span>
#include <string>

namespace switchyard::parallel {
class World;
}

namespace switchyard::launch {

using Arguments = std::span<const std::string>;

void train(Arguments arguments, parallel::World& world);
void quantize(Arguments arguments, parallel::World& world);
void eval(Arguments arguments, parallel::World& world);
void generate(Arguments arguments, parallel::World& world);
void launch(Arguments arguments, parallel::World& world);

// mpirun buries the message of a rank that exits with an error under a banner of its own. So a rank
// that `launch` started hands its status to `launch`. Returns the status to exit with.
int leave_status_with_launcher(int status);

std::string train_options();
std::string quantize_options();
std::string eval_options();
std::string generate_options();
std::string launch_options();

}  // namespace switchyard::launch
