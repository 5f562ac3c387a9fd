// A parsed JSON document, as one list of small nodes. A tree of nlohmann's takes many times the
// text's size, and allocates when it is destroyed, which ends the process if memory has run out.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

namespace hccl4py::engine {

class JsonDocument {
 public:
  enum class Type : uint8_t { kNull, kBoolean, kUnsigned, kOtherNumber, kString, kList, kObject };

  // A node is followed by its children. An object's are key, value, key, value, ...
  using Index = uint32_t;

  // Throws std::invalid_argument with the place and the reason. Takes linear time.
  JsonDocument(std::string_view text, bool allow_comments);

  Type type(Index index) const { return nodes_[index].type; }
  bool has_children(Index index) const { return type(index) >= Type::kList; }
  // The node after this one and all that it contains.
  Index next(Index index) const { return has_children(index) ? nodes_[index].end : index + 1; }
  // Of a node with no children: a string's value, or else its spelling.
  std::string_view text(Index index) const {
    return std::string_view(texts_).substr(nodes_[index].start,
                                           nodes_[index].end - nodes_[index].start);
  }

 private:
  class Builder;

  struct Node {
    Type type;
    uint32_t start;
    uint32_t end;  // Of its text in `texts_`, or of its children.
  };

  std::deque<Node> nodes_;
  std::string texts_;
};

}  // namespace hccl4py::engine
