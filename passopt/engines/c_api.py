"""The part of LLVM's C API that passopt calls, typed for ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

Ref = c_void_p
Out = POINTER(c_void_p)
DiagnosticHandler = ctypes.CFUNCTYPE(None, Ref, Ref)

FUNCTION_INDEX = 0xFFFFFFFF
RETURN_STATUS = 2
ASSEMBLY_FILE, OBJECT_FILE = 0, 1
CODEGEN_DEFAULT = 2
RELOCATION_STATIC, RELOCATION_PIC = 1, 2
SEVERITY_ERROR = 0
EXTERNAL, AVAILABLE_EXTERNALLY, LINK_ONCE_ANY, LINK_ONCE_ODR = 0, 1, 2, 3
WEAK_ANY, WEAK_ODR, APPENDING, INTERNAL, PRIVATE = 5, 6, 7, 8, 9
INVOKE, CALL, CALL_BRANCH = 5, 45, 67  # opcodes
LEXICAL_BLOCKS = (18, 19)  # kinds of metadata
INTERRUPT_CONVENTIONS = (69, 83, 84, 85, 101)  # of MSP430, x86, AVR twice and M68k

_REF_TO_REF = """GetDiagInfoDescription GetErrorMessage GetBufferStart WriteBitcodeToMemoryBuffer PrintModuleToString
    PrintValueToString CloneModule GetModuleContext GetFirstFunction GetNextFunction GetFirstGlobal
    GetNextGlobal GetFirstGlobalAlias GetNextGlobalAlias GetFirstGlobalIFunc GetNextGlobalIFunc
    AliasGetAliasee GetGlobalIFuncResolver GetModuleDataLayout GlobalGetValueType GetFirstUse GetNextUse
    GetUser GetCalledValue GetInstructionParent GetBasicBlockParent GetFirstBasicBlock GetNextBasicBlock
    GetFirstInstruction GetNextInstruction IsAInlineAsm IsAConstantInt IsAValueAsMetadata IsAFunction IsAGlobalValue
    IsAConstant TypeOf GetFirstParam GetNextParam GetSubprogram InstructionGetDebugLoc DILocationGetScope
    DILocationGetInlinedAt DIScopeGetFile"""
_REF_TO_NOTHING = """ContextDispose DisposeMessage DisposeErrorMessage DisposeMemoryBuffer DisposeModule DeleteGlobal"""
# Each has the result's type, and then the arguments' types.
_SIGNATURES = {
    **dict.fromkeys(_REF_TO_REF.split(), (Ref, Ref)),
    **dict.fromkeys(_REF_TO_NOTHING.split(), (None, Ref)),
    "GetVersion": (None, POINTER(c_uint), POINTER(c_uint), POINTER(c_uint)),
    "ParseCommandLineOptions": (None, c_int, POINTER(c_char_p), c_char_p),
    "ContextCreate": (Ref,),
    "ContextSetDiagnosticHandler": (None, Ref, DiagnosticHandler, Ref),
    "ContextSetDiscardValueNames": (None, Ref, c_int),
    "GetDiagInfoSeverity": (c_int, Ref),
    "CreateMemoryBufferWithMemoryRangeCopy": (Ref, c_char_p, c_size_t, c_char_p),
    "GetBufferSize": (c_size_t, Ref),
    "ParseIRInContext": (c_int, Ref, Ref, Out, Out),
    "VerifyModule": (c_int, Ref, c_int, Out),
    "StripModuleDebugInfo": (c_int, Ref),
    "LinkModules2": (c_int, Ref, Ref),
    "GetMetadataKind": (c_uint, Ref),
    "DIFileGetDirectory": (Ref, Ref, POINTER(c_uint)),
    "DIFileGetFilename": (Ref, Ref, POINTER(c_uint)),
    "GetTarget": (c_char_p, Ref),
    "GetModuleFlag": (Ref, Ref, c_char_p, c_size_t),
    "GetNamedMetadataNumOperands": (c_uint, Ref, c_char_p),
    "GetNamedMetadataOperands": (None, Ref, c_char_p, Out),
    "ReplaceMDNodeOperandWith": (None, Ref, c_uint, Ref),
    "ValueAsMetadata": (Ref, Ref),
    "ConstNull": (Ref, Ref),
    "Int32TypeInContext": (Ref, Ref),
    "SetModuleInlineAsm2": (None, Ref, c_char_p, c_size_t),
    "SetSourceFileName": (None, Ref, c_char_p, c_size_t),
    "ABISizeOfType": (c_uint64, Ref, Ref),
    "SetValueName2": (None, Ref, c_char_p, c_size_t),
    "ReplaceAllUsesWith": (None, Ref, Ref),
    "GetValueName2": (c_char_p, Ref, POINTER(c_size_t)),
    "IsDeclaration": (c_int, Ref),
    "IsGlobalConstant": (c_int, Ref),
    "GetLinkage": (c_int, Ref),
    "SetLinkage": (None, Ref, c_int),
    "SetComdat": (None, Ref, Ref),
    "GetEnumAttributeKindForName": (c_uint, c_char_p, c_size_t),
    "CreateEnumAttribute": (Ref, Ref, c_uint, c_uint64),
    "CreateStringAttribute": (Ref, Ref, c_char_p, c_uint, c_char_p, c_uint),
    "AddAttributeAtIndex": (None, Ref, c_uint, Ref),
    "AddCallSiteAttribute": (None, Ref, c_uint, Ref),
    "GetCallSiteEnumAttribute": (Ref, Ref, c_uint, c_uint),
    "GetEnumAttributeAtIndex": (Ref, Ref, c_uint, c_uint),
    "GetStringAttributeAtIndex": (Ref, Ref, c_uint, c_char_p, c_uint),
    "RemoveEnumAttributeAtIndex": (None, Ref, c_uint, c_uint),
    "RemoveStringAttributeAtIndex": (None, Ref, c_uint, c_char_p, c_uint),
    "GetTargetFromTriple": (c_int, c_char_p, Out, Out),
    "CreateTargetMachine": (Ref, Ref, c_char_p, c_char_p, c_char_p, c_int, c_int, c_int),
    "TargetMachineEmitToMemoryBuffer": (c_int, Ref, Ref, c_int, Out, Out),
    "CreatePassBuilderOptions": (Ref,),
    "RunPasses": (Ref, Ref, c_char_p, Ref, Ref),
    "RunPassesOnFunction": (Ref, Ref, c_char_p, Ref, Ref),
    "ModuleCreateWithNameInContext": (Ref, c_char_p, Ref),
    "AddFunction": (Ref, Ref, c_char_p, Ref),
    "GetAttributeCountAtIndex": (c_uint, Ref, c_uint),
    "GetAttributesAtIndex": (None, Ref, c_uint, Out),
    "GetSection": (c_char_p, Ref),
    "GetFunctionCallConv": (c_uint, Ref),
    "GetInstructionOpcode": (c_int, Ref),
    "GetOperand": (Ref, Ref, c_uint),
    "GetOperandUse": (Ref, Ref, c_uint),
    "GetNumOperands": (c_int, Ref),
    "GetNumSuccessors": (c_uint, Ref),
    "GetSuccessor": (Ref, Ref, c_uint),
    "GetIncomingBlock": (Ref, Ref, c_uint),
    "GetTypeKind": (c_int, Ref),
    "GetIntTypeWidth": (c_uint, Ref),
    "MetadataAsValue": (Ref, Ref, Ref),
    "GetMDString": (Ref, Ref, POINTER(c_uint)),
    "ConstIntGetZExtValue": (c_uint64, Ref),
}
_TARGETS = """X86 AArch64 ARM RISCV WebAssembly AVR BPF Hexagon LoongArch M68k Mips MSP430 PowerPC Sparc SystemZ
    Xtensa""".split()


def load(path: str) -> ctypes.CDLL:
    """Open libLLVM with the signatures above, and every back end that it was built with."""
    library = ctypes.CDLL(path)
    for name, (result, *arguments) in _SIGNATURES.items():
        if function := getattr(library, f"LLVM{name}", None):
            function.restype, function.argtypes = result, arguments
    for target in _TARGETS:
        for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
            if initialise := getattr(library, f"LLVMInitialize{target}{part}", None):
                initialise()
    return library
