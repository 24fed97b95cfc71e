// Offers the integer matrix product to OpenVINO, as an operation that can stand in a graph.
//
// OpenVINO copies such a node and its inputs in every step, to infer its shapes. So the weights are not among its
// inputs, and one node runs a whole chain of layers, such as all that lies between two attentions.
#include <algorithm>
#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>
#include <openvino/op/op.hpp>
#include <vector>

#include "product.h"

// A layer, with the numbers of the chain's values that it reads and writes. packing.py declares the same fields.
struct Step {
    const Layer* layer;
    int32_t input;
    int32_t residual;  // -1 for none
    int32_t results[MAX_MATRICES];
};

// The values are numbered in this order: the node's inputs, its outputs, and those that only the chain itself reads.
struct Chain {
    const Step* steps;
    const int32_t* widths;  // of a row of each value
    int32_t step_count, value_count, output_count;
};

// The attribute `chain` is the address of a Chain, which whoever builds the graph keeps for as long as the graph runs.
class IntegerProducts : public ov::op::Op {
public:
    OPENVINO_OP("IntegerProducts", "tokenpace");

    void validate_and_infer_types() override {
        ov::PartialShape shape = get_input_partial_shape(0);
        for (int output = 0; output < chain().output_count; ++output) {
            shape[shape.size() - 1] = chain().widths[get_input_size() + output];
            set_output_type(output, ov::element::f32, shape);
        }
    }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        auto clone = std::make_shared<IntegerProducts>();
        clone->address = address;
        clone->set_arguments(inputs);
        clone->validate_and_infer_types();
        return clone;
    }

    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        visitor.on_attribute("chain", address);
        return true;
    }

    bool has_evaluate() const override { return true; }

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        const size_t rows = inputs[0].get_size() / chain().widths[0];
        std::vector<float*> ports;
        for (const ov::TensorVector* tensors : {&inputs, const_cast<const ov::TensorVector*>(&outputs)})
            for (const ov::Tensor& tensor : *tensors) {
                if (tensor.get_size() != rows * chain().widths[ports.size()]) return false;
                ports.push_back(const_cast<float*>(tensor.data<const float>()));
            }
        for (size_t row = 0; row < rows; row += SLICE_ROWS) run(ports, row, std::min(SLICE_ROWS, rows - row));
        return true;
    }

private:
    // A long prompt is taken in slices, which bounds the working memory that each thread keeps.
    static constexpr size_t SLICE_ROWS = 256;

    void run(const std::vector<float*>& ports, size_t first_row, size_t rows) const {
        thread_local std::vector<std::vector<float>> scratch;
        scratch.resize(std::max<size_t>(scratch.size(), chain().value_count));
        const auto value = [&](size_t number) {
            const size_t width = chain().widths[number];
            if (number < ports.size()) return ports[number] + first_row * width;
            scratch[number].resize(std::max(scratch[number].size(), rows * width));
            return scratch[number].data();
        };
        for (const Step* step = chain().steps; step < chain().steps + chain().step_count; ++step) {
            float* results[MAX_MATRICES];
            std::transform(step->results, step->results + result_count(*step->layer), results, value);
            const float* residual = step->residual < 0 ? nullptr : value(step->residual);
            tokenpace_multiply(step->layer, value(step->input), rows, residual, results);
        }
    }

    const Chain& chain() const { return *reinterpret_cast<const Chain*>(address); }

    int64_t address = 0;
};

OPENVINO_CREATE_EXTENSIONS(std::vector<ov::Extension::Ptr>{std::make_shared<ov::OpExtension<IntegerProducts>>()});
