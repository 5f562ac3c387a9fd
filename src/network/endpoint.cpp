#include "endpoint.h"

#include <memory>
#include <utility>

namespace hccl4py::engine {
namespace {

ucp_request_param_t with_callback(ucp_send_nbx_callback_t callback, void* argument) {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  params.cb.send = callback;
  params.user_data = argument;
  return params;
}

// UCX does not call back for an operation that ends at once.
void call_back_if_done(void* request, const ucp_request_param_t& params) {
  if (!UCS_PTR_IS_PTR(request)) params.cb.send(nullptr, UCS_PTR_STATUS(request), params.user_data);
}

}  // namespace

void Endpoint::connect(ucp_worker_h worker, std::string_view address) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {
      [](void* self, ucp_ep_h, ucs_status_t) { static_cast<Endpoint*>(self)->fail(); }, this};
  if (ucp_ep_create(worker, &params, &handle_) != UCS_OK) return fail();
  // A flush ends once the connection has been made.
  const ucp_request_param_t flush = with_callback(on_flushed, this);
  call_back_if_done(ucp_ep_flush_nbx(handle_, &flush), flush);
}

void Endpoint::close(ucp_worker_h worker) {
  end();
  if (handle_ == nullptr) return;
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  void* const request = ucp_ep_close_nbx(std::exchange(handle_, nullptr), &params);
  if (!UCS_PTR_IS_PTR(request)) return;
  while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
  ucp_request_free(request);
}

Endpoint::Pending::Pending(Endpoint& owner, const Record& its_record, Buffer its_payload)
    : endpoint(owner), record(its_record), payload(std::move(its_payload)) {
  endpoint.unsent_bytes_ += sizeof record.prefix + payload.bytes().size();
}

Endpoint::Pending::~Pending() {
  endpoint.unsent_bytes_ -= sizeof record.prefix + payload.bytes().size();
}

// UCX cannot withdraw a send, so UCX may read borrowed memory only in a send that finishes at once.
void Endpoint::send(const Record& record, ByteView borrowed, Buffer owned) {
  if (state_ == State::kEnded) return;
  const bool is_owned = !owned.bytes().empty();
  if (state_ == State::kOpen && unsent_bytes_ == 0) {
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    void* const request = start_sending(record, is_owned ? owned.bytes() : borrowed, params);
    const ucs_status_t status = UCS_PTR_STATUS(request);
    if (status == UCS_OK) return;
    if (status != UCS_ERR_NO_RESOURCE) return fail();
  }
  auto message =
      std::make_unique<Pending>(*this, record, is_owned ? std::move(owned) : pool_.copy(borrowed));
  if (is_opening()) return held_.push_back(std::move(message));
  transmit(std::move(message));
}

void* Endpoint::start_sending(const Record& record, ByteView payload, ucp_request_param_t& params) {
  // The engine does its own flow control, so a rendezvous would only add a round trip.
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_AM_SEND_FLAG_EAGER;
  return ucp_am_send_nbx(handle_, kData, &record, sizeof record, payload.data(), payload.size(),
                         &params);
}

void Endpoint::transmit(std::unique_ptr<Pending> message) {
  const Pending& sent = *message;
  ucp_request_param_t params = with_callback(on_sent, message.release());
  call_back_if_done(start_sending(sent.record, sent.payload.bytes(), params), params);
}

void Endpoint::on_handshake(MessageId id) {
  if (id == kRequestToSend) owes_clearance_ = true;
  if (id == kClearToSend) awaits_clearance_ = false;
}

bool Endpoint::can_advance() const {
  if (state_ != State::kHandshaking) return state_ == State::kConnected;
  return owes_clearance_ || (!awaits_clearance_ && unsent_handshakes_ == 0);
}

bool Endpoint::advance() {
  if (!can_advance()) return false;
  if (std::exchange(owes_clearance_, false)) {
    // The flag rules out the short path, and so starts wireup.
    send_handshake(kClearToSend, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
  } else if (state_ == State::kConnected) {
    awaits_clearance_ = true;
    send_handshake(kRequestToSend, 0);  // Short, since the endpoint is idle.
  } else if (held_.empty()) {
    state_ = State::kOpen;
  } else {
    // One held message in each turn, so that a read comes before each send. The other node may have
    // finished and left, and a send that fails discards what has not been read.
    std::unique_ptr<Pending> next = std::move(held_.front());
    held_.pop_front();
    transmit(std::move(next));
  }
  return true;
}

void Endpoint::send_handshake(MessageId id, uint32_t attributes) {
  state_ = State::kHandshaking;
  ++unsent_handshakes_;
  ucp_request_param_t params = with_callback(on_handshake_sent, this);
  params.op_attr_mask |= attributes;
  call_back_if_done(ucp_am_send_nbx(handle_, id, &self_, sizeof self_, nullptr, 0, &params),
                    params);
}

void Endpoint::end() {
  state_ = State::kEnded;
  held_.clear();
}

void Endpoint::fail() {
  listener_.on_broken(node_);
  end();
}

void Endpoint::on_flushed(void* request, ucs_status_t status, void* endpoint) {
  auto& self = *static_cast<Endpoint*>(endpoint);
  if (status != UCS_OK) self.fail();
  if (self.state_ == State::kConnecting) self.state_ = State::kConnected;
  if (request != nullptr) ucp_request_free(request);
}

void Endpoint::on_handshake_sent(void* request, ucs_status_t status, void* endpoint) {
  auto& self = *static_cast<Endpoint*>(endpoint);
  if (status != UCS_OK) self.fail();
  --self.unsent_handshakes_;
  if (request != nullptr) ucp_request_free(request);
}

void Endpoint::on_sent(void* request, ucs_status_t status, void* pending) {
  const std::unique_ptr<Pending> owned(static_cast<Pending*>(pending));
  if (status != UCS_OK) owned->endpoint.fail();
  if (request != nullptr) ucp_request_free(request);
}

}  // namespace hccl4py::engine
