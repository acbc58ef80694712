// NCCL's calls, over a file that all members of a communicator map. An operation returns at once and takes its place
// in a stream. It finishes only when every member has reached the same operation, and hangs if they differ.
#include "device.h"

#include <algorithm>
#include <cstring>
#include <fcntl.h>
#include <memory>
#include <random>
#include <string>
#include <sys/mman.h>
#include <vector>

namespace {

constexpr int MOST = 16, INVALID_USAGE = 5, REMOTE_ERROR = 6, NO_COLOR = -1;
constexpr int BYTE = 1;  // a call that only copies must agree on its bytes, and not on their type
constexpr size_t SLOT = 256 << 20, WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
enum Kind { ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, GATHER, REDUCE_SCATTER, ALL_TO_ALL };

struct Id { char name[128]; };
struct Call {
    long kind, count, type, root;
    bool operator!=(const Call& other) const { return memcmp(this, &other, sizeof other); }
};
struct Member {
    std::atomic<long> joined, left, posted, finished, splits, sent[MOST], taken[MOST];
    Call call;
    int split[2][2];  // colour and key, for the last two splits
};

thread_local int group_depth = 0;
thread_local std::vector<std::pair<void*, std::function<bool()>>> transfers;

struct Communicator {
    std::string name;
    int size, rank, file;
    Member* members;
    long issued = 0, sends[MOST] = {}, receives[MOST] = {};
    std::atomic<int> error{0};
    std::atomic<bool> aborted{false};

    Communicator(std::string name, int size, int rank) : name(name), size(size), rank(rank) {
        const char* folder = getenv("SIMGPU_DIR");
        file = open((std::string(folder ? folder : "/tmp") + "/simgpu-" + name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        size_t length = SLOT * (1 + size * size);  // sparse
        if (size > MOST || ftruncate(file, length)) abort();
        members = (Member*)mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        flock alive = {F_WRLCK, SEEK_SET, rank, 1};
        fcntl(file, F_SETLK, &alive);
        members[rank].joined = 1;
        spin_until([&] { return everyone([](Member& member) { return member.joined > 0; }); });
    }

    char* slot(int from, int to) { return (char*)members + SLOT * (1 + from * size + to); }
    template <class Test> bool everyone(Test test) { return std::all_of(members, members + size, test); }
    bool dead(Member& member) {
        flock alive = {F_WRLCK, SEEK_SET, &member - members, 1};
        return &member != members + rank && !fcntl(file, F_GETLK, &alive) && alive.l_type == F_UNLCK;
    }

    // Over NVLink or shared memory a dead peer is silent. Over sockets it raises an error, and the kernel still spins.
    template <class Done> bool wait(Done done) {
        for (int turn = 1; !done() && !aborted; turn++) {
            usleep(300);
            if (turn % 300 == 0 && setting("SIMGPU_SOCKETS", 0) && !everyone([&](Member& it) { return !dead(it); })) {
                error = REMOTE_ERROR;
            }
        }
        return !aborted;
    }

    template <class T> void reduce_as(T* out, size_t first, size_t count, int op) {
        for (size_t i = 0; i < count; i++) {
            T value = ((T*)slot(0, 0))[first + i];
            for (int peer = 1; peer < size; peer++) {
                T next = ((T*)slot(peer, peer))[first + i];
                value = op == 1 ? value * next : op == 2 ? std::max(value, next) : op == 3 ? std::min(value, next) : value + next;
            }
            out[i] = op == 4 ? value / size : value;
        }
    }

    void reduce(void* out, size_t first, const Call& call, int op) {
        if (call.type == 7) reduce_as((float*)out, first, call.count, op);
        else if (call.type == 8) reduce_as((double*)out, first, call.count, op);
        else if (WIDTHS[call.type] == 8) reduce_as((long*)out, first, call.count, op);
        else if (WIDTHS[call.type] == 4) reduce_as((int*)out, first, call.count, op);
        else if (WIDTHS[call.type] == 1) reduce_as((unsigned char*)out, first, call.count, op);
        else memcpy(out, slot(0, 0) + first * 2, call.count * 2);  // half precision takes rank 0's values
    }

    void execute(long number, Call call, const void* in, char* out, int op) {
        size_t bytes = call.count * WIDTHS[call.type];
        if (!wait([&] { return everyone([&](Member& member) { return member.finished >= number - 1; }); })) return;
        size_t offered = call.kind == REDUCE_SCATTER || call.kind == ALL_TO_ALL ? bytes * size : bytes;
        if (offered > SLOT) abort();
        memcpy(slot(rank, rank), in, offered);
        members[rank].call = call;
        members[rank].posted = number;
        if (!wait([&] { return everyone([&](Member& member) { return member.posted >= number && !(member.call != call); }); })) return;
        bool mine = call.root == rank;
        if (call.kind == ALL_REDUCE || (call.kind == REDUCE && mine)) reduce(out, 0, call, op);
        if (call.kind == REDUCE_SCATTER) reduce(out, rank * call.count, call, op);
        if (call.kind == BROADCAST) memcpy(out, slot(call.root, call.root), bytes);
        for (int peer = 0; peer < size; peer++) {
            if (call.kind == ALL_GATHER || (call.kind == GATHER && mine)) memcpy(out + peer * bytes, slot(peer, peer), bytes);
            if (call.kind == ALL_TO_ALL) memcpy(out + peer * bytes, slot(peer, peer) + rank * bytes, bytes);
        }
        members[rank].finished = number;
    }

    int collective(Call call, const void* in, void* out, int op, void* stream) {
        auto launch = [=](Stream& on) { on.push([=, number = ++issued] { execute(number, call, in, (char*)out, op); }); };
        if (!Stream::capture(launch)) launch(Stream::of(stream));
        return aborted ? INVALID_USAGE : 0;
    }
};

// The sends and receives of one group make progress together, as one kernel.
int flush(Communicator* any) {
    static thread_local Communicator* latest;
    latest = any ? any : latest;
    if (group_depth || transfers.empty()) return 0;
    Stream::of(transfers[0].first).push([batch = transfers, comm = latest]() mutable {
        comm->wait([&] {
            batch.erase(std::remove_if(batch.begin(), batch.end(), [](auto& it) { return it.second(); }), batch.end());
            return batch.empty();
        });
    });
    transfers.clear();
    return 0;
}

}  // namespace

API ncclGetUniqueId(Id* id) {
    std::random_device random;
    memset(id, 0, sizeof *id);
    snprintf(id->name, sizeof id->name, "%08x%08x", random(), random());
    return 0;
}
API ncclCommInitRank(Communicator** comm, int size, Id id, int rank) { *comm = new Communicator(id.name, size, rank); return 0; }
API ncclCommInitRankConfig(Communicator** comm, int size, Id id, int rank) { return ncclCommInitRank(comm, size, id, rank); }
API ncclCommSplit(Communicator* parent, int color, int key, Communicator** comm) {
    Member& me = parent->members[parent->rank];
    long number = me.splits + 1;
    me.split[number % 2][0] = color;
    me.split[number % 2][1] = key;
    me.splits = number;
    spin_until([&] { return parent->everyone([&](Member& member) { return member.splits >= number; }); });
    int size = 0, rank = 0;
    for (int peer = 0; peer < parent->size; peer++) {
        auto [its_color, its_key] = parent->members[peer].split[number % 2];
        size += its_color == color;
        rank += its_color == color && std::pair(its_key, peer) < std::pair(key, parent->rank);
    }
    std::string name = parent->name + "." + std::to_string(number) + "." + std::to_string(color);
    *comm = color == NO_COLOR ? nullptr : new Communicator(name, size, rank);
    return 0;
}
API ncclCommFinalize(Communicator* comm) {
    spin_until([&] { return comm->members[comm->rank].finished >= comm->issued || comm->aborted; });
    return 0;
}
API ncclCommDestroy(Communicator* comm) {  // a collective among the ranks of a node
    ncclCommFinalize(comm);
    comm->members[comm->rank].left = 1;
    auto gone = [&](Member& member) { return member.left || comm->dead(member); };
    spin_until([&] { return setting("SIMGPU_SOCKETS", 0) || comm->aborted || comm->everyone(gone); });
    return 0;
}
API ncclCommAbort(Communicator* comm) { comm->aborted = true; return 0; }
API ncclCommGetAsyncError(Communicator* comm, int* error) { *error = comm->error; return 0; }
API ncclCommCount(Communicator* comm, int* size) { *size = comm->size; return 0; }
API ncclCommUserRank(Communicator* comm, int* rank) { *rank = comm->rank; return 0; }
API ncclCommRegister(Communicator*, void* buffer, size_t, void** handle) { *handle = buffer; return 0; }
API ncclCommDeregister() { return 0; }
API ncclRedOpCreatePreMulSum(int* op) { *op = 0; return 0; }
API ncclRedOpDestroy() { return 0; }
API ncclGroupStart() { group_depth++; return 0; }
API ncclGroupEnd() { group_depth--; return flush(nullptr); }

API ncclAllReduce(const void* in, void* out, long count, int type, int op, Communicator* comm, void* stream) {
    return comm->collective({ALL_REDUCE, count, type, 0}, in, out, op, stream);
}
API ncclReduce(const void* in, void* out, long count, int type, int op, int root, Communicator* comm, void* stream) {
    return comm->collective({REDUCE, count, type, root}, in, out, op, stream);
}
API ncclReduceScatter(const void* in, void* out, long count, int type, int op, Communicator* comm, void* stream) {
    return comm->collective({REDUCE_SCATTER, count, type, 0}, in, out, op, stream);
}
API ncclBroadcast(const void* in, void* out, long count, int type, int root, Communicator* comm, void* stream) {
    return comm->collective({BROADCAST, count * (long)WIDTHS[type], BYTE, root}, comm->rank == root ? in : out, out, 0, stream);
}
API ncclBcast(void* data, long count, int type, int root, Communicator* comm, void* stream) {
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}
API ncclAllGather(const void* in, void* out, long count, int type, Communicator* comm, void* stream) {
    return comm->collective({ALL_GATHER, count * (long)WIDTHS[type], BYTE, 0}, in, out, 0, stream);
}
API ncclGather(const void* in, void* out, long count, int type, int root, Communicator* comm, void* stream) {
    return comm->collective({GATHER, count, type, root}, in, out, 0, stream);
}
API ncclAlltoAll(const void* in, void* out, long count, int type, Communicator* comm, void* stream) {
    return comm->collective({ALL_TO_ALL, count, type, 0}, in, out, 0, stream);
}

// A transfer to oneself shares the collectives' slot, so it uses the slot's second half.
API ncclSend(const void* in, long count, int type, int peer, Communicator* comm, void* stream) {
    transfers.emplace_back(stream, [=, number = ++comm->sends[peer]] {
        std::atomic<long>&sent = comm->members[comm->rank].sent[peer], &taken = comm->members[peer].taken[comm->rank];
        if (sent == number - 1 && taken == number - 1) {
            memcpy(comm->slot(comm->rank, peer) + SLOT / 2, in, count * WIDTHS[type]);
            sent = number;
        }
        return taken >= number;
    });
    return flush(comm);
}
API ncclRecv(void* out, long count, int type, int peer, Communicator* comm, void* stream) {
    transfers.emplace_back(stream, [=, number = ++comm->receives[peer]] {
        std::atomic<long>&sent = comm->members[peer].sent[comm->rank], &taken = comm->members[comm->rank].taken[peer];
        if (sent != number || taken != number - 1) return false;
        memcpy(out, comm->slot(peer, comm->rank) + SLOT / 2, count * WIDTHS[type]);
        taken = number;
        return true;
    });
    return flush(comm);
}
