// All that this project knows about the internals of MXNet 1.9's official x86-64 wheels: the memory
// layout of the types that MXNet passes to an operator, and the names of the MXNet functions that
// this library calls.
//
// MXNet's own headers cannot be used for this. The wheels were built by GCC 4.8, whose
// std::function and std::unordered_map are laid out differently from a newer compiler's.
// std::vector, std::shared_ptr and the reference-counted std::string have the same layout in both.
// wheel_check.cc decides whether this file describes the loaded MXNet.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <typeinfo>
#include <vector>

#if !defined(_GLIBCXX_USE_CXX11_ABI) || _GLIBCXX_USE_CXX11_ABI
#error "Build against libstdc++ with -D_GLIBCXX_USE_CXX11_ABI=0"
#endif

namespace dropblock::wheel {

constexpr int kOldestVersion = 10900, kNewestVersion = 10901;
constexpr char kCompiler[] = "GCC: (GNU) 4.8.";  // its signature in the library's .comment section
// This compiler built NVIDIA's part of mxnet-cu100 and cu101. It lacks C++11, so it cannot have
// built any of MXNet's own code.
constexpr char kVendorCompiler[] = "GCC: (GNU) 4.1.";

// The layout of GCC 4.8's std::function. A Function wraps a plain function, which gets the Function
// itself as its first argument, and so can read `context`.
struct Function {
  template <typename Result, typename... Arguments>
  explicit Function(Result (*function)(const Function&, Arguments...), const void* data = nullptr)
      : context(data), invoker(reinterpret_cast<void*>(function)) {}

  static Function Empty() {
    Function empty(static_cast<void (*)(const Function&)>(nullptr));
    empty.manager = nullptr;
    return empty;
  }

  const void* context;
  const void* unused = nullptr;
  bool (*manager)(Function&, const Function&, int) = [](Function& to, const Function& from,
                                                        int op) {
    constexpr int kClone = 2;
    if (op == kClone) to.context = from.context;
    return false;
  };
  void* invoker;
};

// The layout of GCC 4.8's std::unordered_map<std::string, std::string>.
struct Dictionary {
  struct Item {
    Item* next;
    std::string key, value;
  };
  void* buckets;
  size_t bucket_count;
  Item* first;
  size_t size;
  size_t rehash_policy[2];
};

// The layout of dmlc::any.
struct Any {
  struct Type {
    void (*destroy)(void* storage);
    void (*copy)(void* storage, const void* from);
    const std::type_info* info;
  };
  const Type* type;
  void* storage[3];
};

struct ParamFieldInfo {
  std::string name, type, type_info, description;
};

// The leading members of nnvm::Op.
struct Op {
  std::string name, description;
  std::vector<ParamFieldInfo> arguments;
  uint32_t num_inputs, num_outputs, support_level;
  Function get_num_outputs, get_num_inputs, attr_parser;
};

struct NodeAttrs {
  const Op* op;
  std::string name;
  Dictionary dict;
  Any parsed;
  std::vector<void*> subgraphs;
};

struct Node;

struct NodeEntry {
  std::shared_ptr<Node> node;
  uint32_t index, version;
};

// The leading members of nnvm::Node. Only MXNet may create or destroy a Node.
struct Node {
  NodeAttrs attrs;
  std::vector<NodeEntry> inputs;
  std::vector<std::shared_ptr<Node>> control_deps;
};

struct Symbol {
  std::vector<NodeEntry> outputs;
};

struct TShape {
  static constexpr int kInline = 4;
  int ndim;  // -1 when unknown
  int heap_capacity;
  int64_t inline_sizes[kInline];
  int64_t* heap;  // allocated with new[]

  const int64_t* begin() const { return ndim <= kInline ? inline_sizes : heap; }
  const int64_t* end() const { return begin() + ndim; }

  void Assign(const std::vector<int64_t>& sizes) {
    const int count = sizes.size();
    if (count > kInline && count > heap_capacity) {
      int64_t* larger = new int64_t[count];
      delete[] heap;
      heap = larger;
      heap_capacity = count;
    }
    ndim = count;
    for (int i = 0; i < count; ++i) (count <= kInline ? inline_sizes : heap)[i] = sizes[i];
  }
};

struct TBlob {
  void* data;
  TShape shape;
  int type;
  void* dltensor[6];
};

// The leading members of oneDNN's dnnl_memory_desc_t.
struct OneDnnLayout {
  static constexpr int kMostAxes = 12, kBlocked = 2;
  int ndim;
  int64_t sizes[kMostAxes];
  int type;
  int64_t padded_sizes[kMostAxes], padded_offsets[kMostAxes], offset;
  int kind;
  // The remaining members are valid only if `kind` is kBlocked.
  int64_t strides[kMostAxes];
  int blocks;
  int64_t block_sizes[kMostAxes], block_axes[kMostAxes];
};

// The leading members of NDArray::Chunk, in a build with oneDNN.
struct Chunk {
  char* data;
  void* rest_of_handle[3];
  void* aux_handles[3];
  struct OneDnnMemory {
    std::shared_ptr<void> memory;
    OneDnnLayout layout;
  }* onednn;
};

struct NDArray {
  std::shared_ptr<Chunk> chunk;
  TShape shape;
  size_t byte_offset;
  int type;
  bool reuse;
  int storage_type;
  NodeEntry entry;
  TBlob blob;
};

enum DeviceType { kCpu = 1, kGpu = 2 };
enum StorageType { kUnknownStorage = -1, kDenseStorage = 0 };
enum DispatchMode { kUnknownDispatch = -1, kFCompute, kFComputeEx, kFComputeFallback };
enum ResourceType { kTempSpace = 1, kParallelRandom = 2 };

enum OperationKind { kNoSkip = 7 };  // MXNet's FnProperty

struct Context {
  DeviceType device_type;
  int32_t device_id;
};

struct Engine {
  // The first entries in the engine's table of virtual functions.
  struct Functions {
    void *notify_shutdown, *stop, *start;
    void* (*new_variable)(Engine*);
  } const* functions;

  void* NewVariable() { return functions->new_variable(this); }
};

// The object that an OpStatePtr points to. The engine treats each call that uses the state as a
// write to `variable`.
struct OpState {
  void* variable;
  void* state;
};

struct Resource {
  ResourceType type;
  void* variable;
  int32_t id;
  void** object;  // a RandGenerator begins with the pointer to its states
};

struct OpContext {
  bool need_grad, is_train;
  struct {
    Context context;
    void** stream;  // an mshadow::Stream<gpu> begins with its cudaStream_t
    void* aux_stream;
    bool is_bulk;
  } run;
  void* on_complete[3];
  std::vector<Resource> requested;
};

#ifdef __x86_64__
static_assert(sizeof(Op) == 152 && sizeof(NodeAttrs) == 120 && sizeof(TBlob) == 112 &&
              sizeof(NDArray) == 224);
#endif

// MXNet's exported functions. A member function takes its object as the first argument.
struct Api {
  // The instances of nnvm::Op::set_attr<T>, one for each type T of attribute that this library
  // sets.
  using SetAttr = void (*)(Op*, const std::string& name, const Function& value, int priority);
  SetAttr set_count, set_names, set_indices, set_pairs, set_resources, set_gradient;
  SetAttr set_infer_shape, set_infer_type, set_infer_storage, set_compute, set_compute_arrays;
  SetAttr set_create_state, set_stateful_compute, set_stateful_compute_arrays;
  void (*set_flag)(Op*, const std::string& name, const bool& value, int priority);

  void* (*get_space)(const Resource*, size_t bytes);
  void (*allocate)(const NDArray*);
  void (*destroy_array)(NDArray*);

  // These functions are all null in builds without oneDNN.
  struct {
    bool (*is_reordered)(const Chunk*);
    void (*make_plain)(Chunk*);
    // Constructs a plain copy of the array at `copy`. MXNet's function returns its result by value,
    // which the ABI turns into this first argument.
    void (*copy_plain)(NDArray* copy, const NDArray*);
    // Declares that the array will be written in this layout. Returns null for a view, whose layout
    // cannot be changed.
    void* (*set_layout)(const NDArray*, const OneDnnLayout&);
    // Returns the thread's list of pending oneDNN work. That list also keeps alive what
    // `set_layout` has made, until `submit` runs the list.
    void* (*get_stream)();
    void (*submit)(void* stream, bool clean_up);
  } onednn;

  Engine* (*get_engine)();
  int (*push)(void (*run)(void* run_context, void* data), void* data, void (*free)(void* data),
              const Context*, void** read, int reads, void** written, int writes,
              const OperationKind*, int priority, const char* name);

  int (*get_version)(int* version);
  int (*get_op)(const char* name, Op** op);
  int (*create_symbol)(Op*, unsigned count, const char** keys, const char** values, Symbol**);
  int (*free_symbol)(Symbol*);

  // Calls `bind(member, symbol, required)` for each member.
  template <typename Bind>
  void ForEach(Bind bind_as) {
    const auto bind = [&](auto& member, const std::string& name) { bind_as(member, name, true); };
    const auto setter = [&](SetAttr& member, const std::string& signature) {
      bind(member, "_ZN4nnvm2Op8set_attrISt8functionIF" + signature + "EEEERS0_RKSsRKT_i");
    };
    setter(set_count, "jRKNS_9NodeAttrsE");
    setter(set_names, "St6vectorISsSaISsEERKNS_9NodeAttrsE");
    setter(set_indices, "St6vectorIjSaIjEERKNS_9NodeAttrsE");
    setter(set_pairs, "St6vectorISt4pairIiiESaIS5_EERKNS_9NodeAttrsE");
    setter(set_resources,
           "St6vectorIN5mxnet15ResourceRequestESaIS5_EERKNS_9NodeAttrsEiNS4_12DispatchModeE");
    setter(set_gradient, "St6vectorINS_9NodeEntryESaIS4_EERKSt10shared_ptrINS_4NodeEERKS6_");
    setter(set_infer_shape, "bRKNS_9NodeAttrsEPSt6vectorIN5mxnet6TShapeESaIS8_EESB_");
    setter(set_infer_type, "bRKNS_9NodeAttrsEPSt6vectorIiSaIiEES9_");
    setter(set_infer_storage, "bRKNS_9NodeAttrsEiPN5mxnet12DispatchModeEPSt6vectorIiSaIiEESC_");
    setter(set_compute,
           "vRKNS_9NodeAttrsERKN5mxnet9OpContextERKSt6vectorINS6_5TBlobESaISB_EERKSA_INS6_"
           "9OpReqTypeESaISG_EESF_");
    setter(set_compute_arrays,
           "vRKNS_9NodeAttrsERKN5mxnet9OpContextERKSt6vectorINS6_7NDArrayESaISB_EERKSA_INS6_"
           "9OpReqTypeESaISG_EESF_");
    setter(set_create_state,
           "N5mxnet10OpStatePtrERKNS_9NodeAttrsENS3_7ContextERKSt6vectorINS3_6TShapeESaISA_EERKS9_"
           "IiSaIiEE");
    setter(set_stateful_compute,
           "vRKN5mxnet10OpStatePtrERKNS3_9OpContextERKSt6vectorINS3_5TBlobESaISB_EERKSA_INS3_"
           "9OpReqTypeESaISG_EESF_");
    setter(set_stateful_compute_arrays,
           "vRKN5mxnet10OpStatePtrERKNS3_9OpContextERKSt6vectorINS3_7NDArrayESaISB_EERKSA_INS3_"
           "9OpReqTypeESaISG_EESF_");
    bind(get_engine, "_ZN5mxnet6Engine3GetEv");
    bind(push, "MXEnginePushSync");
    bind(get_space, "_ZNK5mxnet8Resource18get_space_internalEm");
    bind(allocate, "_ZNK5mxnet7NDArray13CheckAndAllocEv");
    bind(set_flag, "_ZN4nnvm2Op8set_attrIbEERS0_RKSsRKT_i");
    bind(destroy_array, "_ZN5mxnet7NDArrayD1Ev");
    bind_as(onednn.make_plain, "_ZN5mxnet7NDArray5Chunk15Reorder2DefaultEv", false);
    const auto bind_onednn = [&](auto& member, const std::string& name) {
      bind_as(member, name, onednn.make_plain != nullptr);
    };
    bind_onednn(onednn.is_reordered, "_ZNK5mxnet7NDArray5Chunk8IsMKLDNNEv");
    bind_onednn(onednn.copy_plain, "_ZNK5mxnet7NDArray15Reorder2DefaultEv");
    bind_onednn(onednn.set_layout, "_ZN5mxnet7NDArray16CreateMKLDNNDataERKN4dnnl6memory4descE");
    bind_onednn(onednn.get_stream, "_ZN5mxnet12MKLDNNStream3GetEv");
    bind_onednn(onednn.submit, "_ZN5mxnet12MKLDNNStream6SubmitEb");
    bind(get_version, "MXGetVersion");
    bind(get_op, "NNGetOpHandle");
    bind(create_symbol, "NNSymbolCreateAtomicSymbol");
    bind(free_symbol, "NNSymbolFree");
  }
};

}  // namespace dropblock::wheel
