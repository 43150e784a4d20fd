<?xml version="1.0" encoding="utf-8"?>
<JobTemplate Name="Default" Description="For jobs that name no template. Other templates take from it what they omit.">
  <TemplateItem PropertyName="ExpandedPriority" Default="2000" MinVal="0" MaxVal="4000"/>
  <TemplateItem PropertyName="UnitType" Default="Core" ValueRange=""/>
</JobTemplate>
