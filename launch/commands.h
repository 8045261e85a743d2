// The subcommands of `switchyard`. Each takes the arguments after its name.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace switchyard {
class Options;
}
namespace switchyard::parallel {
class World;
}

namespace switchyard::trainer {
struct Job;
}

namespace switchyard::launch {

using Arguments = std::span<const std::string>;

void train(Arguments arguments, parallel::World& world);
void verify(Arguments arguments, parallel::World& world);
void quantize(Arguments arguments, parallel::World& world);
void eval(Arguments arguments, parallel::World& world);
void generate(Arguments arguments, parallel::World& world);
void tokenize(Arguments arguments, parallel::World& world);
void prepare(Arguments arguments, parallel::World& world);
void export_checkpoint(Arguments arguments, parallel::World& world);
void plan(Arguments arguments, parallel::World& world);
void report(Arguments arguments, parallel::World& world);

// Reads the flags that `options` declares, and returns the other arguments.
std::vector<std::string> take_own_flags(Arguments arguments, Options options);
// From JOB.yaml [--section.key VALUE]...
trainer::Job job_of(const char* command, Arguments arguments);
std::string version();

// This one is no rank: it starts them. Returns the status to exit with.
int launch(Arguments arguments);
// comm.init_timeout_seconds, from a whole command line. Ranks need it before they run the command.
double seconds_to_join(Arguments arguments);
// A whole command line, which has `launch` put before it if it is a `verify` that needs more ranks
// than this one process.
std::vector<std::string> with_enough_ranks(std::vector<std::string> arguments);

std::string train_options();
std::string quantize_options();
std::string eval_options();
std::string generate_options();
std::string tokenize_options();
std::string prepare_options();
std::string export_options();
std::string plan_options();
std::string report_options();
std::string launch_options();

}  // namespace switchyard::launch
