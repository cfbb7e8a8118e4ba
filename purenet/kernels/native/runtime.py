"""What runs when XLA calls a kernel, as LLVM's text. No Python runs in a call.

The tasks are cut into a range for each of XLA's threads. A thread starts with its core's range,
whose data the kernel before has left in its cache, and then helps with the others. The calling
thread works too, and waits only for tasks that are under way, so a busy or missing pool costs time
but cannot hang.
"""

import os
import sys
from collections.abc import Sequence

# The first types are the leading fields of those in jaxlib's include/xla/ffi/api/c_api.h.
_LAUNCH = """
%Extension = type {i64, i32, ptr, ptr}                ; size, type, next, metadata
%Metadata = type {i64, i64, ptr, i32, i32, i32}       ; ..., major, minor, traits
%Buffers = type {i64, ptr, i64, ptr, ptr}             ; size, extension, count, types, buffers
%Buffer = type {i64, ptr, i32, ptr}                   ; size, extension, dtype, data
%Frame = type {i64, ptr, ptr, ptr, i32, %Buffers, %Buffers}  ; ..., api, context, stage, in, out
%Api = type {[6 x i64], [11 x ptr], ptr, ptr}         ; ..., schedule, count threads
%Request = type {i64, ptr, ptr, ptr, ptr}             ; size, extension, context, arguments

; A late helper still reads this after the call has returned, so its last user frees it. Fields:
; users, threads at work, tasks done, the job, the caller's core, and the arrays' addresses.
%Job = type {i64, i64, ptr, ptr, i64, ptr}  ; tasks, ranges, the task, scratch, its stride, counters
%Call = type {i64, i64, i64, %Job, i32, [0 x ptr]}
%Counter = type [16 x i64]                  ; Each has cache lines of its own.

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @YIELD()

define internal void @work(ptr %call) {
entry:
  %threads = getelementptr %Call, ptr %call, i64 0, i32 1
  %done = getelementptr %Call, ptr %call, i64 0, i32 2
  %field = getelementptr %Call, ptr %call, i64 0, i32 3
  %arrays = getelementptr %Call, ptr %call, i64 0, i32 5
  %job = load %Job, ptr %field
  %tasks = extractvalue %Job %job, 0
  %ranges = extractvalue %Job %job, 1
  %task = extractvalue %Job %job, 2
  %scratch = extractvalue %Job %job, 3
  %stride = extractvalue %Job %job, 4
  %counters = extractvalue %Job %job, 5
  %thread = atomicrmw add ptr %threads, i64 1 monotonic
  %offset = mul i64 %thread, %stride
  %own = getelementptr i8, ptr %scratch, i64 %offset
  %core = call i32 @own_core()
  %home = zext i32 %core to i64
  br label %enter
enter:
  %visited = phi i64 [0, %entry], [%more, %move_on]
  %before = phi i64 [-1, %entry], [%previous, %move_on]
  %turn = add i64 %home, %visited
  %range = urem i64 %turn, %ranges
  %counter = getelementptr %Counter, ptr %counters, i64 %range
  %low = mul i64 %range, %tasks
  %high = add i64 %low, %tasks
  %first = udiv i64 %low, %ranges
  %last = udiv i64 %high, %ranges
  br label %claim
claim:
  %previous = phi i64 [%before, %enter], [%number, %run]
  %claimed = atomicrmw add ptr %counter, i64 1 monotonic
  %number = add i64 %first, %claimed
  %exists = icmp slt i64 %number, %last
  br i1 %exists, label %run, label %move_on
run:
  call void %task(ptr %arrays, ptr %own, i64 %number, i64 %previous)
  %finished = atomicrmw add ptr %done, i64 1 release
  br label %claim
move_on:
  %more = add i64 %visited, 1
  %all = icmp eq i64 %more, %ranges
  br i1 %all, label %end, label %enter
end:
  ret void
}

define internal void @leave(ptr %call) {
entry:
  %users = atomicrmw sub ptr %call, i64 1 acq_rel
  %last = icmp eq i64 %users, 1
  br i1 %last, label %free, label %end
free:
  call void @free(ptr %call)
  br label %end
end:
  ret void
}

define internal void @help(ptr %call) {
  %field = getelementptr %Call, ptr %call, i64 0, i32 4
  %core = load i32, ptr %field
  call void @avoid(i32 %core)
  call void @work(ptr %call)
  call void @leave(ptr %call)
  ret void
}

; Copies the buffers' addresses to %to, and returns the place after them.
define internal ptr @addresses(ptr %side, ptr %to) {
entry:
  %fields = load %Buffers, ptr %side
  %count = extractvalue %Buffers %fields, 2
  %buffers = extractvalue %Buffers %fields, 4
  br label %copy
copy:
  %n = phi i64 [0, %entry], [%next, %copy]
  %from = getelementptr ptr, ptr %buffers, i64 %n
  %buffer = load ptr, ptr %from
  %field = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %data = load ptr, ptr %field
  %place = getelementptr ptr, ptr %to, i64 %n
  store ptr %data, ptr %place
  %next = add i64 %n, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %copy, label %end
end:
  %after = getelementptr ptr, ptr %to, i64 %count
  ret ptr %after
}

define ptr @purenet_launch(
  ptr %frame, ptr %task, ptr %prepare_pages, i64 %tasks, i64 %most, i64 %stride, i64 %count
) {
entry:
  %threads = alloca i64
  %request = alloca %Request
  %fields = load %Frame, ptr %frame
  %extension = extractvalue %Frame %fields, 1
  %api = extractvalue %Frame %fields, 2
  %context = extractvalue %Frame %fields, 3
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %which, label %prepare
which:
  %question = load %Extension, ptr %extension
  %kind = extractvalue %Extension %question, 1
  %wants_metadata = icmp eq i32 %kind, 1
  br i1 %wants_metadata, label %describe, label %prepare
describe:
  %metadata = extractvalue %Extension %question, 3
  %version = getelementptr %Metadata, ptr %metadata, i64 0, i32 3
  store [3 x i32] [i32 0, i32 3, i32 0], ptr %version
  ret ptr null
prepare:
  %end_of_call = getelementptr %Call, ptr null, i64 0, i32 5, i64 %count
  %end_of_counters = getelementptr %Counter, ptr %end_of_call, i64 %most, i64 16
  %size = ptrtoint ptr %end_of_counters to i64
  %call = call ptr @calloc(i64 1, i64 %size)
  %in = getelementptr %Frame, ptr %frame, i64 0, i32 5
  %out = getelementptr %Frame, ptr %frame, i64 0, i32 6
  %operands = getelementptr %Call, ptr %call, i64 0, i32 5
  %results = call ptr @addresses(ptr %in, ptr %operands)
  %after = call ptr @addresses(ptr %out, ptr %results)
  %last_result = getelementptr ptr, ptr %after, i64 -1
  %scratch = load ptr, ptr %last_result
  call void %prepare_pages(ptr %results)

  %functions = load %Api, ptr %api
  %schedule = extractvalue %Api %functions, 2
  %count_threads = extractvalue %Api %functions, 3
  store i64 1, ptr %threads
  %q0 = insertvalue %Request {i64 32, ptr null, ptr null, ptr null, ptr null}, ptr %context, 2
  %q1 = insertvalue %Request %q0, ptr %threads, 3
  store %Request %q1, ptr %request
  %no_pool = call ptr %count_threads(ptr %request)
  %pool = load i64, ptr %threads
  %some = call i64 @llvm.smax.i64(i64 %pool, i64 1)
  %users = call i64 @llvm.smin.i64(i64 %some, i64 %most)

  %counters = getelementptr %Counter, ptr %after, i64 1
  %core = call i32 @own_core()
  %c0 = insertvalue %Call zeroinitializer, i64 %users, 0
  %c1 = insertvalue %Call %c0, i64 %tasks, 3, 0
  %c2 = insertvalue %Call %c1, i64 %users, 3, 1
  %c3 = insertvalue %Call %c2, ptr %task, 3, 2
  %c4 = insertvalue %Call %c3, ptr %scratch, 3, 3
  %c5 = insertvalue %Call %c4, i64 %stride, 3, 4
  %c6 = insertvalue %Call %c5, ptr %counters, 3, 5
  %c7 = insertvalue %Call %c6, i32 %core, 4
  store %Call %c7, ptr %call
  %s0 = insertvalue %Request {i64 40, ptr null, ptr null, ptr @help, ptr null}, ptr %context, 2
  %s1 = insertvalue %Request %s0, ptr %call, 4
  store %Request %s1, ptr %request
  br label %spawn
spawn:
  %started = phi i64 [1, %prepare], [%next, %helper]
  %lacking = icmp slt i64 %started, %users
  br i1 %lacking, label %helper, label %own
helper:
  %refused = call ptr %schedule(ptr %request)
  %next = add i64 %started, 1
  br label %spawn
own:
  %is_shared = icmp sgt i64 %users, 1
  br i1 %is_shared, label %make_way, label %work
make_way:
  %yielded = call i32 @YIELD()
  br label %work
work:
  call void @work(ptr %call)
  %counter = getelementptr %Call, ptr %call, i64 0, i32 2
  br label %wait
wait:
  %done = load atomic i64, ptr %counter acquire, align 8
  %all = icmp eq i64 %done, %tasks
  br i1 %all, label %end, label %pause
pause:
  %ignored = call i32 @YIELD()
  br label %wait
end:
  call void @leave(ptr %call)
  ret ptr null
}

declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
""".replace("YIELD", "SwitchToThread" if os.name == "nt" else "sched_yield")

# Linux may queue a woken helper behind its caller for milliseconds, while another core is idle. So
# the caller yields once, and a helper that finds itself on the caller's core moves away.
_ON_LINUX = """
declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_setaffinity(i32, i64, ptr)

define internal i32 @own_core() {
  %core = call i32 @sched_getcpu()
  ret i32 %core
}

define internal void @avoid(i32 %core) {
entry:
  %allowed = alloca [128 x i8], align 8
  %own = call i32 @sched_getcpu()
  %same = icmp eq i32 %own, %core
  %listed = icmp ult i32 %core, 1024
  %shares = and i1 %same, %listed
  br i1 %shares, label %ask, label %end
ask:
  %failed = call i32 @sched_getaffinity(i32 0, i64 128, ptr %allowed)
  %known = icmp eq i32 %failed, 0
  br i1 %known, label %move, label %end
move:
  %index = lshr i32 %core, 6
  %word = getelementptr i64, ptr %allowed, i32 %index
  %place = and i32 %core, 63
  %shift = zext i32 %place to i64
  %bit = shl i64 1, %shift
  %all = load i64, ptr %word
  %others = xor i64 %all, %bit
  store i64 %others, ptr %word
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %allowed)
  store i64 %all, ptr %word
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %allowed)
  br label %end
end:
  ret void
}
"""
_ELSEWHERE = """
define internal i32 @own_core() { ret i32 0 }
define internal void @avoid(i32 %core) { ret void }
"""
TEXT = _LAUNCH + (_ON_LINUX if sys.platform == "linux" else _ELSEWHERE)

_HANDLER = """
declare ptr @purenet_launch(ptr, ptr, ptr, i64, i64, i64, i64)
declare i32 @madvise(i64, i64, i32)

define internal void @prepare_pages(ptr %results) {{
  {}
  ret void
}}

define ptr @handler(ptr %frame) {{
  %error = call ptr @purenet_launch(
    ptr %frame, ptr @task, ptr @prepare_pages, i64 {}, i64 {}, i64 {}, i64 {}
  )
  ret ptr %error
}}
"""

# XLA maps a large program's memory anew at each call, and faults on small pages can take a tenth
# of a step. So on Linux a large result asks for huge pages, as NumPy's arrays do. It asks for those
# around it too, where XLA's own ops have their results.
HUGE_PAGE, MARGIN = 2**21, 2**24
_ADVICE = """
  %place{n} = getelementptr ptr, ptr %results, i64 {n}
  %address{n} = load i64, ptr %place{n}
  %before{n} = sub i64 %address{n}, {margin}
  %first{n} = and i64 %before{n}, -{page}
  call i32 @madvise(i64 %first{n}, i64 {size}, i32 14)
"""


def handler(tasks: int, threads: int, scratch: int, operands: int, results: Sequence[int]) -> str:
    """The function that XLA calls. `scratch` is a thread's bytes, and `results` each result's."""
    advice = (
        _ADVICE.format(n=n, page=HUGE_PAGE, margin=MARGIN, size=size + 2 * MARGIN)
        for n, size in enumerate(results)
        if size >= HUGE_PAGE // 2 and sys.platform == "linux"
    )
    return _HANDLER.format("".join(advice), tasks, threads, scratch, operands + len(results) + 1)
