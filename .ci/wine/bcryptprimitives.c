/* Wine 8 has no bcryptprimitives.dll, from which every Rust binary (nutpie, ruff, pydantic) imports this function. */
#include <windows.h>
#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE buffer, SIZE_T byte_count) {
    return RtlGenRandom(buffer, (ULONG)byte_count);
}
