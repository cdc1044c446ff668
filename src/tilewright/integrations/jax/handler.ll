; An XLA FFI handler that calls one kernel on XLA's own buffers. The types are those of xla/ffi/api/c_api.h.
; handler.py loads a copy for each kernel and fills in @tw_kernel.

%List = type { i64, ptr, i64, ptr, ptr }                     ; size and extension, count, kinds, items
%Frame = type { i64, ptr, ptr, ptr, i32, %List, %List }      ; size and extension, api, context, stage, operands, results
%Buffer = type { i64, ptr, i32, ptr, i64, ptr }              ; size and extension, dtype, data, rank, dimensions
%Extension = type { i64, i32, ptr, ptr }                     ; size, kind, next, metadata
%Version = type { i64, ptr, i32, i32 }                       ; size and extension, major, minor
%Metadata = type { i64, %Version, i32 }                      ; size, version, traits
%Api = type { i64, ptr, %Version, ptr, ptr }                 ; size and extension, version, internals, Error_Create
%Error = type { i64, ptr, ptr, i32 }                         ; size and extension, message, code

%Context = type { ptr, ptr, i64, i64, i64, i64, ptr }
%Tensor = type { ptr, i32, i32, i32, i32, ptr, ptr, i64 }
%Parameter = type { i32, i32, i32 }                          ; role (operand, result, scalar), position, DLPack type
%Kernel = type { ptr, ptr, ptr, i64, ptr, i64, ptr }         ; packed, parallel_for, scratch, threads, describe, count, parameters

@tw_kernel = global %Kernel zeroinitializer, align 8

declare void @free(ptr)

; A scalar arrives as a float32, an int32, or the eight bytes of its slot.
define internal i64 @scalar(i32 %dtype, ptr %data) #0 {
entry:
  switch i32 %dtype, label %raw [i32 4, label %integer  i32 11, label %real]
integer:
  %int = load i32, ptr %data
  %long = sext i32 %int to i64
  ret i64 %long
real:
  %float = load float, ptr %data
  %double = fpext float %float to double
  %bits = bitcast double %double to i64
  ret i64 %bits
raw:
  %slot = load i64, ptr %data, align 4
  ret i64 %slot
}

define internal i64 @argument(%Frame %frame, %Parameter %parameter, ptr %tensor) #0 {
entry:
  %role = extractvalue %Parameter %parameter, 0
  %position = extractvalue %Parameter %parameter, 1
  %operands = extractvalue %Frame %frame, 5, 4
  %results = extractvalue %Frame %frame, 6, 4
  %written = icmp eq i32 %role, 1
  %items = select i1 %written, ptr %results, ptr %operands
  %item = getelementptr ptr, ptr %items, i32 %position
  %buffer.at = load ptr, ptr %item
  %buffer = load %Buffer, ptr %buffer.at
  %data = extractvalue %Buffer %buffer, 3
  %is.scalar = icmp eq i32 %role, 2
  br i1 %is.scalar, label %number, label %array
number:
  %dtype = extractvalue %Buffer %buffer, 2
  %value = call i64 @scalar(i32 %dtype, ptr %data)
  ret i64 %value
array:
  %rank = extractvalue %Buffer %buffer, 4
  %ndim = trunc i64 %rank to i32
  %shape = extractvalue %Buffer %buffer, 5
  %type = extractvalue %Parameter %parameter, 2
  %a = insertvalue %Tensor { ptr null, i32 1, i32 0, i32 0, i32 0, ptr null, ptr null, i64 0 }, ptr %data, 0
  %b = insertvalue %Tensor %a, i32 %ndim, 3
  %c = insertvalue %Tensor %b, i32 %type, 4
  %d = insertvalue %Tensor %c, ptr %shape, 5
  store %Tensor %d, ptr %tensor
  %address = ptrtoint ptr %tensor to i64
  ret i64 %address
}

define internal ptr @run(%Frame %frame) #0 {
entry:
  %kernel = load %Kernel, ptr @tw_kernel
  %count = extractvalue %Kernel %kernel, 5
  %parameters = extractvalue %Kernel %kernel, 6
  %context = alloca %Context
  %error = alloca %Error
  %message = alloca [1024 x i8]
  %tensors = alloca %Tensor, i64 %count
  %slots = alloca i64, i64 %count
  br label %bind
bind:
  %i = phi i64 [0, %entry], [%next, %bind]
  %parameter.at = getelementptr %Parameter, ptr %parameters, i64 %i
  %parameter = load %Parameter, ptr %parameter.at
  %tensor = getelementptr %Tensor, ptr %tensors, i64 %i
  %value = call i64 @argument(%Frame %frame, %Parameter %parameter, ptr %tensor)
  %slot = getelementptr i64, ptr %slots, i64 %i
  store i64 %value, ptr %slot
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %bind, label %launch
launch:
  %packed = extractvalue %Kernel %kernel, 0
  %parallel_for = extractvalue %Kernel %kernel, 1
  %scratch = extractvalue %Kernel %kernel, 2
  %threads = extractvalue %Kernel %kernel, 3
  %a = insertvalue %Context zeroinitializer, ptr %parallel_for, 0
  %b = insertvalue %Context %a, ptr %scratch, 1
  %c = insertvalue %Context %b, i64 %threads, 2
  store %Context %c, ptr %context
  %status = call i32 %packed(ptr %context, ptr %slots)
  %after = load %Context, ptr %context
  %lent = extractvalue %Context %after, 6
  call void @free(ptr %lent)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %done, label %failed
done:
  ret ptr null
failed:
  %describe = extractvalue %Kernel %kernel, 4
  %index = extractvalue %Context %after, 4
  %extent = extractvalue %Context %after, 5
  store i8 0, ptr %message
  call void %describe(i32 %status, i64 %index, i64 %extent, ptr %message, i64 1024)
  %filled = insertvalue %Error { i64 28, ptr null, ptr null, i32 3 }, ptr %message, 2  ; INVALID_ARGUMENT
  store %Error %filled, ptr %error
  %api = extractvalue %Frame %frame, 2
  %create.at = getelementptr %Api, ptr %api, i64 0, i32 4
  %create = load ptr, ptr %create.at
  %result = call ptr %create(ptr %error)
  ret ptr %result
}

; XLA first calls a handler with the metadata extension (kind 1), to ask which version of the interface it follows.
define ptr @tw_handler(ptr %frame.at) #0 {
entry:
  %extension.at.at = getelementptr %Frame, ptr %frame.at, i64 0, i32 1
  %extension.at = load ptr, ptr %extension.at.at
  %plain = icmp eq ptr %extension.at, null
  br i1 %plain, label %execute, label %extended
extended:
  %extension = load %Extension, ptr %extension.at
  %kind = extractvalue %Extension %extension, 1
  %asking = icmp eq i32 %kind, 1
  br i1 %asking, label %answer, label %execute
answer:
  %metadata = extractvalue %Extension %extension, 3
  %version = getelementptr %Metadata, ptr %metadata, i64 0, i32 1
  store %Version { i64 24, ptr null, i32 0, i32 3 }, ptr %version
  %traits = getelementptr %Metadata, ptr %metadata, i64 0, i32 2
  store i32 0, ptr %traits
  ret ptr null
execute:
  %frame = load %Frame, ptr %frame.at
  %result = call ptr @run(%Frame %frame)
  ret ptr %result
}
