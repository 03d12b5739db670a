#include "server/serve.h"

int main(int argc, char** argv) { return mla::ServerMain(argc, argv); }
