<?xml version="1.0" encoding="utf-8"?>
<Job Name="primes" xmlns="http://schemas.microsoft.com/HPCS2008R2/scheduler/">
  <Tasks>
    <Task Name="sieve" Type="ParametricSweep" StartValue="1" EndValue="20" CommandLine="python3 primes.py *" />
  </Tasks>
</Job>
