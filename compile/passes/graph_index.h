// Who makes and who reads each value: what a pass matches its patterns against. It describes the
// graph as it was when the index was made.
#pragma once

#include "compile/ir/graph.h"

namespace switchyard::compile {

// Whether it is a call of that operator, in any overload, that writes to none of its arguments.
bool calls(const Node& node, std::string_view name);
const View& view_of(const Argument& argument);
bool are_same_view(const Argument& a, const Argument& b);
Argument tensor_list(const std::vector<const Node*>& nodes, size_t argument);

class GraphIndex {
 public:
  explicit GraphIndex(JointGraph& joint);

  Node* producer(ValueId id) const;                 // Null for an input.
  int uses(ValueId id) const { return uses_[id]; }  // A result of the graph counts as one.
  // Whether a view sees all of a contiguous value, in order. It may be reshaped.
  bool sees_whole(const View& view) const;

  // The nodes whose results, added up, are the given node's, and serve nothing else. That is the
  // node itself unless it is such a sum.
  std::vector<const Node*> terms_of(const Node& node) const;

 private:
  Graph& graph_;
  std::vector<int> producers_;
  std::vector<int> uses_;
};

}  // namespace switchyard::compile
